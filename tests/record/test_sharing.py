"""A ledger is shared through git and on a site: its evidence must be there, and no secret."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import editledger
from editledger import BadInput
from editledger.experiments.edit.page import weights
from editledger.record.redaction import scrubbed
from lab import SCREEN
from recorded import everything, git

KEY = "sk-" + "a1b2c3d4" * 3
HARNESS = """
import json, os, sys
print(os.environ.get("OPENAI_API_KEY_2"), os.environ.get("DB_PASSWD"))
ids = os.environ["EDITLEDGER_IDS"].split(",")
assert ids == sys.argv[1].split(",")
with open(os.environ["EDITLEDGER_OUT"] + "/o.jsonl", "w") as out:
    out.writelines(json.dumps({"id": name, "solved": 1}) + "\\n" for name in ids)
"""


def harnessed(lab, *words, **settings):
    (lab.root / "harness.py").write_text(HARNESS)
    harness = {"command": [sys.executable, "harness.py", "{ids}", *words]}
    return lab.edit(
        "x", stage=[SCREEN | {"controls": 0, "references": 1, "shard_size": 12, "harness": harness} | settings]
    )


def test_a_scorers_exception_leaves_its_address_and_key_out_of_the_record_and_the_site(lab):
    lab.edit("x", stage=[SCREEN | {"scorer": "scorer.py:score"}])
    message = f"'https://judge.example.invalid/v1 refused {KEY[:3]}' + {KEY[3:]!r}"
    (lab.root / "ledger/x/scorer.py").write_text(f"def score(task, reply):\n    raise OSError({message})\n")
    lab.freeze("x")
    with pytest.raises(BadInput, match="refused"):
        lab.run("x")
    lab.note("x", f"It refused {KEY}. See https://example.invalid/why.")
    published = everything(lab) + (lab.site().index.parent / "entries/x/index.html").read_text()
    assert "<address> refused <secret>" in published and "https://example.invalid/why" in published
    assert KEY not in published and "judge.example" not in published


def test_a_harnesss_log_loses_the_values_of_secret_variables(lab, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY_2", "second-key-value")
    monkeypatch.setenv("DB_PASSWD", "hunter-of-old")
    lab.freeze(harnessed(lab))
    lab.run("x")
    assert "<secret> <secret>" in everything(lab)
    assert "second-key-value" not in everything(lab) and "hunter" not in everything(lab)


@pytest.mark.parametrize(
    "words", [["--api-key", KEY], ["--api-key=9f8e7d6c5b4a"], ["--token", "9f8e7d6c5b4a"], ["postgres://me:pw@host/db"]]
)
def test_a_literal_key_is_refused_at_the_freeze(lab, words):
    with pytest.raises(BadInput, match="holds a key or a password"):
        lab.freeze(harnessed(lab, *words))
    assert not (lab.root / "ledger/x/record").exists()


def test_what_only_looks_like_a_key_is_frozen(lab):
    assert lab.freeze(harnessed(lab, "--api-key", "EMPTY", "--max-tokens", "100000000", "task-20240101a"))[0].freeze


@given(st.text(max_size=30), st.text(max_size=30), st.sampled_from(" \n\"'=:("))
def test_a_key_is_redacted_wherever_it_stands(before, after, mark):
    assert KEY not in scrubbed(f"{before}{mark}{KEY}{after}")


def test_a_shard_of_thousands_of_long_ids_goes_through_a_harness(lab):
    lab.write("screen.jsonl", [{"id": f"some-organisation__a-long-repository-name.0123abcd-{i}"} for i in range(3000)])
    lab.freeze(harnessed(lab, shard_size=3000))
    assert lab.run("x")[0].measures["screen.edit.solved"].value == 3000


def test_evidence_is_committed_whatever_the_root_ignores(lab, tmp_path):
    (lab.root / ".gitignore").write_text("*.log\n*.safetensors\n*.json\n*.jsonl\nrecord/\nx/\n")
    (lab.root / "ledger/.gitignore").write_text(".lock\n.*.partial\n__pycache__/\nmine.txt")  # as released, and more
    lab.freeze(harnessed(lab))
    lab.run("x")
    git(lab, "init"), git(lab, "add", "-A"), git(lab, "commit", "-m", "all"), git(lab, "clone", ".", tmp_path / "clone")
    assert list((tmp_path / "clone").glob("ledger/x/observations/*.log"))
    cloned = editledger.verify(workspace=tmp_path / "clone")
    assert (cloned.problems, cloned.head) == ([], lab.verify().head)
    assert not list((tmp_path / "clone").glob("[ec]*/**/*.safetensors"))
    assert "mine.txt\n" in (lab.root / "ledger/.gitignore").read_text()


def test_another_branchs_entry_leaves_no_ghost(lab):
    git(lab, "init", "-b", "main"), git(lab, "add", "-A"), git(lab, "commit", "-m", "start")
    git(lab, "checkout", "-b", "idea")
    lab.freeze(lab.assay("x"))
    (lab.root / "ledger/x/.lock").touch()
    git(lab, "add", "-A"), git(lab, "commit", "-m", "idea"), git(lab, "checkout", "main")
    assert (lab.root / "ledger/x").exists()
    assert lab.list_entries() == []
    assert lab.new("x", template="npz").name == "x"


def test_an_error_spells_out_a_task_ids_terminal_escapes(lab):
    lab.write("a.jsonl", [{"id": "a\x1b[2Jb", "solved": 1}])
    lab.write("b.jsonl", [{"id": "other", "solved": 1}])
    done = lab.command(
        "compare", "--reference", lab.root / "materials/a.jsonl", "--edit", lab.root / "materials/b.jsonl"
    )
    assert "a\\x1b[2Jb" in done.stderr and "\x1b" not in done.stderr


def test_a_bug_in_a_renderer_is_not_shown_as_tampering(lab, monkeypatch):
    lab.freeze(lab.edit("x"))
    monkeypatch.setattr(weights, "which", lambda view: None + 1)
    with pytest.raises(TypeError):
        lab.site()
