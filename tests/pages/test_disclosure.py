"""What leaves the workspace: all that checks an entry, and nothing unspent or private."""

import json
import re
import shutil

import pytest
import tomlkit
from test_pages import _replying, copy, scene  # noqa: F401

import editledger
from editledger import BadInput
from editledger.execution.local import Local
from editledger.record.files import sha256_file
from lab import CONFIRM, ROOT, SCREEN, questions
from programme import world

# ruff: noqa: F811


def everything(folder):
    return "\n".join(path.read_text() for path in folder.rglob("*") if path.is_file())


def rows(*paths):
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def test_a_confirmation_that_stopped_early_publishes_only_the_tasks_that_it_spent(tmp_path):
    for part in ("ledger/comma-contrast", "ledger/npz-gpt2", "materials/frozen"):
        shutil.copytree(ROOT / part, tmp_path / part)
    site = editledger.site(workspace=tmp_path).index.parent
    observations = tmp_path / "ledger/comma-contrast/observations"
    measured = {row["task"] for row in rows(*observations.glob("confirm-0*"))}
    planned = {row["id"] for row in rows(*observations.glob("confirm-plan-*"))}
    pool = rows(ROOT / "materials/clauses-confirm.jsonl")
    published = everything(site)
    assert measured < planned
    assert {task["id"] for task in pool if f'"{task["id"]}"' in published} == measured
    assert {task["id"] for task in pool if f'"{task["prompt"]}"' in published} == measured
    listed = rows(site / "entries/comma-contrast/tasks/confirm.jsonl")
    wanted = {task["id"]: task["choices"][task["correct"]] for task in pool if task["id"] in measured}
    assert {task["id"]: task["choices"][task["correct"]] for task in listed} == wanted
    [families] = site.glob("entries/npz-gpt2/raw/frozen/*.csv")
    assert sha256_file(families).startswith(families.stem)


def test_imported_outcomes_are_published_only_as_far_as_they_spent_the_pool(copy, tmp_path):
    for name in set(copy.root.glob("ledger/[!.]*")) - {copy.root / "ledger/confirmed"}:
        shutil.rmtree(name)
    published = everything(copy.site().index.parent)
    [pool] = copy.status().pools
    assert sum(task["prompt"] in published for task in questions("c", 200)) == pool.tasks - pool.fresh == 100
    assert len(set(re.findall(r'"c\d{1,3}"', published))) == 100


def test_a_private_set_leaves_no_prompt_or_reply_under_any_name(lab):
    def mark(**sets):
        (lab.root / "policy.toml").write_text(tomlkit.dumps({"set": sets}))

    tasks = [row | {"answers": ["rain"]} for row in questions("s", 12)]
    lab.write("screen.jsonl", tasks)
    lab.write("copied.jsonl", [row | {"id": f"other-{row['id']}"} for row in tasks])
    table = {"stage": "screen", "tasks": SCREEN["tasks"], "max_tokens": 6}
    mark(hidden=table)
    lab.freeze(lab.edit("named", "contrast", stage=[{"name": "screen", "set": "hidden"}]))
    lab.freeze(lab.edit("copied", "contrast", stage=[SCREEN | {"tasks": "materials/copied.jsonl"}]))
    for name in ("named", "copied"):
        _replying(lab, name)
    lab.pretest(lab.edit("tuned", pretest={"tasks": SCREEN["tasks"], "max_tokens": 4}))
    secrets = [*(row["prompt"] for row in tasks), "second line", "prompt_ids", "top_before"]
    site = lab.site().index.parent
    assert all(secret in everything(site) for secret in secrets)

    mark(hidden=table | {"private": True})
    lab.freeze(lab.edit("later", "contrast", stage=[{"name": "screen", "set": "hidden"}]))  # the set is still the same
    for _ in ("while the policy marks it", "and once it has left the policy"):
        assert not lab.site().failing
        published = everything(site) + lab.site("named").index.read_text()
        assert [secret for secret in secrets if secret in published] == []
        mark()
    scores = rows(*site.glob("entries/named/raw/observations/screen-0*"))
    assert {row["solved"] for row in scores if row["arm"] == "edit"} == {0, 1}
    assert "second line" in lab.show("named").runs[0].flips[0].edit


def test_a_private_sets_transcripts_stay_behind(lab):
    world.furnish(lab.root, pool=400)
    lab.freeze(world.draft(lab.root, "x", lab.model, {"skill": 0}))
    lab.run("x")
    assert "Run the tests." in everything(lab.site().index.parent)
    policy = tomlkit.parse((lab.root / "policy.toml").read_text())
    policy["set"]["screen_v1"]["private"] = True
    (lab.root / "policy.toml").write_text(tomlkit.dumps(policy))
    published = everything(lab.site().index.parent)
    assert "Run the tests." not in published and "Mend screen-" not in published and "the set is private" in published


def test_an_error_that_names_an_unspent_task_is_not_published(lab, monkeypatch):
    lab.freeze(lab.edit("x", "contrast", stage=[SCREEN, CONFIRM]))
    lab.outcomes("x", "screen", lambda arm, i: arm == "edit")

    def refuse(self, arms, requests, temperature):
        raise BadInput("The task c17 asks for a secret.")

    monkeypatch.setattr(Local, "generate", refuse)
    with pytest.raises(BadInput):
        lab.run("x")
    assert "a secret" in lab.show("x").runs[-1].errors[0]
    published = everything(lab.site().index.parent)
    assert "a secret" not in published and not re.search(r'"c\d{1,3}"', published)


def test_no_site_is_written_under_a_policy_that_cannot_be_read(copy):
    (copy.root / "policy.toml").write_text('[set.x]\nstage = "screen"\ntasks = "materials/screen.jsonl"\nprivat = true')
    with pytest.raises(BadInput, match="private"):
        copy.site()
    assert not (copy.root / "site").exists()


def test_one_entry_is_one_file_that_needs_no_other(scene, tmp_path):
    page = scene.site("confirmed", out=tmp_path / "x.html", source="https://example.invalid/w").index.read_text()
    assert list(tmp_path.glob("**/*.*")) == [tmp_path / "x.html"] and "<svg" in page and "--paper:" in page
    targets = {target for target in re.findall(r'(?:href|src)="([^"]*)"', page) if not target.startswith("#")}
    assert targets == {"data:,", "https://example.invalid/w"}
    assert "sha256sum * | sha256sum" in page


@pytest.mark.parametrize(
    ("entry", "options", "cause"),
    [
        ("confirmed", {"out": "folder"}, "confirmed.html"),
        (None, {"out": "x.html"}, "name the entry"),
        (None, {"out": "folder", "source": "https://me:word@example.invalid/w"}, "no user or password"),
    ],
)
def test_a_wrong_place_is_refused(scene, tmp_path, entry, options, cause):
    with pytest.raises(BadInput, match=cause):
        scene.site(entry, **options | {"out": tmp_path / options["out"]})
