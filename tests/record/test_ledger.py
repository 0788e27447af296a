"""The record: freezing, tampering, resuming, sharing and merging."""

import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import editledger
from editledger import BadInput, CheckFailed, InvalidRun
from editledger.engine.updates import Updates
from editledger.execution.local import Local
from editledger.record.files import json_bytes, sha256
from editledger.record.log import Record
from editledger.record.redaction import without_paths
from editledger.record.workspace import Workspace
from lab import SCREEN, Lab
from recorded import git


@pytest.fixture(scope="module")
def finished(tmp_path_factory, base):
    """An edit with a pre-test and a screen, and an assay. Tests leave it as they found it."""
    lab = Lab(tmp_path_factory.mktemp("finished"), base("llama"))
    lab.freeze([lab.edit("x", "custom", pretest={"controls": 1}), lab.assay("a")])
    lab.run(["x", "a"])
    lab.note("x", "A remark.")
    return lab


def frozen_files(lab):
    folders = (lab.root / "ledger", lab.root / "materials/frozen")
    return sorted(file for folder in folders for file in folder.rglob("*") if file.is_file() and file.name[0] != ".")


def problems_with(lab, file, data):
    original = file.read_bytes()
    try:
        file.unlink() if data is None else file.write_bytes(data)
        return lab.verify().problems
    finally:
        file.write_bytes(original)


@settings(max_examples=5)
@given(st.floats(0, 0.9999), st.integers(1, 255))
def test_a_change_to_any_byte_of_any_frozen_file_is_named(finished, where, flip):
    assert {file.suffix for file in frozen_files(finished)} >= {
        ".toml",
        ".sh",
        ".py",
        ".safetensors",
        ".json",
        ".jsonl",
    }
    for file in frozen_files(finished):
        data = bytearray(file.read_bytes())
        data[int(where * len(data))] ^= flip
        assert any(file.relative_to(finished.root).as_posix() in found for found in problems_with(finished, file, data))


def test_only_the_newest_events_can_vanish_and_a_kept_head_catches_those(finished):
    head = finished.verify().head
    unnoticed = [file for file in frozen_files(finished) if not problems_with(finished, file, None)]
    assert sorted(file.name.split("-")[1] for file in unnoticed) == ["note", "result"]
    for file in unnoticed:
        moved = file.rename(finished.root / "away")
        assert not finished.verify(head=head).ok
        moved.rename(file)
    assert finished.verify(head=head).ok


def test_verify_exits_with_1_and_names_the_file(finished):
    file = finished.root / "ledger/x/directions.safetensors"
    original = file.read_bytes()
    file.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
    done = finished.command("verify")
    file.write_bytes(original)
    assert done.returncode == 1
    assert "ledger/x/directions.safetensors" in done.stdout
    assert finished.command("verify").returncode == 0


def test_a_verdict_rewritten_with_its_hash_does_not_survive_recomputing(finished, tmp_path):
    root = shutil.copytree(finished.root, tmp_path / "copy")
    [file] = root.glob("ledger/a/record/*-result-*")
    event = json.loads(file.read_bytes())
    event["data"]["measures"]["test.patch_interaction"]["value"] += 1
    file.unlink()
    file.with_name(f"{file.name[:-21]}{sha256(json_bytes(event))[:16]}.json").write_bytes(json_bytes(event))
    [problem] = editledger.verify(workspace=root).problems
    assert "does not follow from its observations" in problem


def test_a_frozen_entry_cannot_quietly_vanish_but_a_draft_can(lab):
    lab.freeze([lab.assay("first"), lab.assay("second")])
    head = lab.verify().head
    lab.fit(lab.edit("draft"))
    assert lab.verify(head=head).ok
    shutil.rmtree(lab.root / "ledger/draft")
    assert lab.verify().ok
    shutil.rmtree(lab.root / "ledger/first")
    assert "of ledger/first, which is gone" in lab.verify().problems[0]


def test_the_record_holds_versions_and_hashes_but_no_absolute_path(finished):
    texts = [file.read_text() for file in finished.root.glob("*/*/**/*.json*")]
    assert not any(str(finished.root.parent) in text for text in texts)
    view = finished.show("x")
    assert view.runs[0].environment["device"] == "cpu" or "NVIDIA" in view.runs[0].environment["device"]
    assert set(view.freeze["environment"]["packages"]) >= {"torch", "transformers", "peft"}
    assert "model.layers.0.mlp.up_proj.weight" in json.loads(
        (finished.root / view.freeze["base"]["tensors"]).read_text()
    )


def test_paths_are_cut_from_recorded_errors():
    assert (
        without_paths("No file '/home/a b/c.txt' or /var/x/y.bin, 3/4 of https://host/a/b")
        == "No file 'c.txt' or y.bin, 3/4 of https://host/a/b"
    )


def test_run_refuses_a_draft_a_changed_entry_and_a_withdrawn_one(lab):
    with pytest.raises(BadInput, match="not frozen"):
        lab.run(lab.edit("x"))
    lab.freeze("x")
    original = (file := lab.root / "ledger/x/entry.toml").read_text()
    file.write_text(original.replace("helps", "harms"))
    with pytest.raises(CheckFailed, match=r"ledger/x/entry.toml has changed"):
        lab.run("x")
    assert lab.show("x").spec["hypothesis"] == "It *helps*."
    file.write_text(original)
    assert lab.withdraw("x", "A better idea came.").state == "withdrawn"
    with pytest.raises(BadInput, match="withdrawn"):
        lab.run("x")
    assert lab.verify().ok


def test_later_changes_to_materials_harm_no_frozen_entry(lab):
    lab.freeze(lab.edit("x"))
    for file in (lab.root / "materials").glob("*.*l"):
        file.unlink()
    shutil.rmtree(lab.root / "edits/x")
    assert lab.run("x")[0].measures["screen.tasks"].value == 12
    assert lab.verify().ok


def test_a_moved_base_is_found_on_the_shelf(base, tmp_path, monkeypatch):
    lab = Lab(tmp_path / "lab", shutil.copytree(base("llama"), tmp_path / "here/tiny"))
    lab.freeze(lab.edit("x"))
    (tmp_path / "here").rename(tmp_path / "there")
    with pytest.raises(BadInput, match="EDITLEDGER_MODELS"):
        lab.build()
    monkeypatch.setenv("EDITLEDGER_MODELS", str(tmp_path / "there"))
    assert lab.build()[0].frozen


def test_an_unknown_measure_is_refused_at_the_freeze_with_a_suggestion(lab):
    with pytest.raises(BadInput, match=r"'screen.gian'.*Did you mean 'screen.gain'"):
        lab.freeze(lab.edit("x", prediction=[{"measure": "screen.gian", "low": 1}]))
    with pytest.raises(BadInput, match=r"screen.control4.solved"):
        lab.freeze(lab.edit("x", prediction=[{"measure": "screen.control4.solved", "low": 1}]))
    assert not (lab.root / "ledger/x/record").exists()


@pytest.mark.parametrize("error", [RuntimeError("no room in /tmp/some/where.bin"), KeyboardInterrupt()])
def test_a_stopped_run_resumes_at_its_shard_and_ends_as_an_undisturbed_one(lab, monkeypatch, error):
    sampled = SCREEN | {"temperature": 1.0, "samples": 2}
    lab.freeze([lab.edit("x", stage=[sampled]), lab.edit("calm", stage=[sampled])])
    real, calls = Local.generate, []

    def generate(*args):
        calls.append(1)
        if len(calls) == 2:
            raise error
        return real(*args)

    monkeypatch.setattr(Local, "generate", generate)
    with pytest.raises(type(error)):
        lab.run("x")
    stopped = lab.show("x")
    assert (stopped.state, stopped.verdict, stopped.next) == ("running", None, "editledger run x")
    assert stopped.runs[0].errors == (["RuntimeError: no room in where.bin"] if isinstance(error, Exception) else [])
    assert lab.dry_run("x")[0].shards_done == 1
    [resumed] = lab.run("x")
    assert len(calls) == 4
    [calm] = lab.run("calm")
    assert resumed.measures == calm.measures
    assert [name[-18:] for name in resumed.runs[0].files] == [name[-18:] for name in calm.runs[0].files]


def test_an_arm_that_is_not_live_makes_the_run_invalid(lab, monkeypatch):
    lab.freeze(lab.edit("x"))
    monkeypatch.setattr(Updates, "of_arm", lambda updates, arm: [])
    with pytest.raises(InvalidRun, match="not live"):
        lab.run("x")
    assert lab.show("x").verdict == "invalid"
    assert not list(lab.root.glob("ledger/x/record/*-shard-*"))


def test_eight_processes_writing_one_ledger_lose_no_event(lab):
    names = [lab.assay("a"), lab.assay("b")]
    script = "import editledger, sys\nfor i in range(20):\n"
    script += "    editledger.note('ab'[i % 2], f'{sys.argv[1]} {i}', workspace=sys.argv[2])"
    writers = [subprocess.Popen([sys.executable, "-c", script, str(k), lab.root]) for k in range(8)]
    assert [writer.wait() for writer in writers] == [0] * 8
    events = [event for name in names for event in Record(Workspace(lab.root), name).events]
    assert sorted(event.text for event in events) == sorted(f"{k} {i}" for k in range(8) for i in range(20))
    assert len({parent for event in events for parent in event.header.parents}) == 158  # two unbranched chains
    assert lab.verify().ok


def test_one_entry_cannot_run_twice_at_once(lab, monkeypatch):
    lab.freeze(lab.edit("x"))
    real, rivals = Local.prove_live, []
    monkeypatch.setattr(Local, "prove_live", lambda local: rivals.append(lab.command("run", "x")) or real(local))
    lab.run("x")
    assert (rivals[0].returncode, rivals[0].stderr) == (2, "editledger: Another process is working on x.\n")


@pytest.fixture
def clones(lab, tmp_path):
    """Two clones with one frozen entry in common, and a function that merges the second into the first."""
    lab.freeze(lab.edit("common"))
    git(lab, "init", "-b", "main"), git(lab, "add", "-A"), git(lab, "commit", "-m", "start")
    git(lab, "clone", ".", tmp_path / "other")
    other = Lab(tmp_path / "other", lab.model)

    def merge():
        for clone in (lab, other):
            git(clone, "add", "-A"), git(clone, "commit", "-m", "work")
        git(lab, "pull", "--no-rebase", "--no-edit", other.root, "main")

    return lab, other, merge


def test_two_clones_merge_and_verify_also_under_autocrlf(clones, tmp_path):
    ours, theirs, merge = clones
    for clone, name in ((ours, "x"), (theirs, "y")):
        clone.freeze(clone.edit(name, edit={"rank": 1}))
        clone.run(name)
        clone.note("common", f"From {name}.")
    merge()
    ours.note("common", "After the merge.")
    git(ours, "add", "-A"), git(ours, "commit", "-m", "note"), git(ours, "clone", ".", tmp_path / "fresh")
    assert editledger.verify(workspace=tmp_path / "fresh").ok
    assert not list((tmp_path / "fresh").glob("edits/*/*.safetensors"))
    assert [built.name for built in editledger.build(workspace=tmp_path / "fresh")] == ["common", "x", "y"]
    assert len(Record(Workspace(ours.root), "common").events[-1].header.parents) == 2


def test_rival_runs_are_reported(clones):
    ours, theirs, merge = clones
    ours.run("common"), theirs.run("common")
    merge()
    assert "common has rival runs of its screen" in ours.verify().problems[0]
    ours.withdraw("common", "It was run twice.")
    assert ours.verify().ok


def test_rival_promotions_are_a_conflict_until_one_is_withdrawn(clones):
    ours, theirs, merge = clones
    for clone, name in ((ours, "x"), (theirs, "y")):
        clone.confirmed(name)
        clone.promote(name)
    merge()
    assert ours.verify().problems == ["conflict: x and y are rival promotions to generation 1; withdraw all but one"]
    ours.withdraw("y", "x came first.")
    assert ours.verify().ok


def test_double_use_that_a_merge_brings_to_light_blocks_promotion(clones):
    ours, theirs, merge = clones
    ours.confirmed("x"), theirs.confirmed("y")
    merge()
    with pytest.raises(CheckFailed, match="no longer fresh"):
        ours.promote("y")
    assert "y was confirmed on tasks that were no longer fresh" in ours.verify().warnings[0]
    assert ours.promote("x").generation == 1


@pytest.mark.parametrize("link", ["edits/x", "ledger/x/directions.safetensors", "materials/frozen"])
def test_a_link_in_a_strangers_ledger_leads_nowhere(lab, tmp_path, link):
    lab.freeze(lab.edit("x"))
    outside = (lab.root / link).rename(tmp_path / "outside")
    (lab.root / link).symlink_to(outside)
    for file in outside.glob("adapter_*"):
        file.unlink()
    if link == "materials/frozen":
        assert "leads outside the workspace" in lab.verify().problems[0]
    else:
        with pytest.raises(editledger.LedgerError, match="leads outside"):
            lab.build()
    assert not list(outside.glob("adapter_*"))


def test_a_models_own_code_is_never_run(base, tmp_path):
    folder = shutil.copytree(base("llama"), tmp_path / "base")
    remote = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config", "AutoModelForCausalLM": "novel.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | remote))
    (folder / "novel.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    lab = Lab(tmp_path / "lab", folder)
    for base_table in ({}, {"quantize": "nf4"}):
        with pytest.raises(BadInput, match="its own code is never run"):
            lab.build(lab.edit("x", base=base_table))
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused_by_name(lab):
    data = json_bytes({"format": 99})
    (folder := lab.root / "ledger" / lab.assay("a") / "record").mkdir()
    (folder / f"0001-freeze-{sha256(data)[:16]}.json").write_bytes(data)
    with pytest.raises(BadInput, match="newer editledger"):
        lab.list_entries()
