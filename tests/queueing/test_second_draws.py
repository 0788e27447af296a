"""Each way in which an eager author once made an unearned champion, or got stuck."""

import json
import shutil

import pytest

import editledger
from editledger import BadInput, CheckFailed, InvalidRun, Unfinished
from lab import CONFIRM, SCREEN, Lab, questions
from programme import world
from recorded import outcomes

BOTH = [SCREEN, CONFIRM | {"limit": 100}]
OWN = {"stage": [{"name": "screen"} | world.SCREEN, {"name": "confirm"} | world.CONFIRM]}


def wins(arm, _):
    return arm == "edit"


def status_of(lab, name):
    return next(entry for entry in lab.list_entries() if entry.name == name)


def page(lab, name):
    return (lab.site().index.parent / f"entries/{name}/index.html").read_text()


def test_the_frozen_harness_runs_whatever_has_become_of_its_script(lab, toy):
    (lab.root / "policy.toml").unlink()
    toy("x", OWN, seed=1)
    toy("honest", OWN, seed=1)
    [honest] = lab.run("honest")
    script = lab.root / "agent.py"
    script.write_text(script.read_text().replace("    able = ", '    able = (arm == "edit") + '))
    [view] = lab.run("x")
    assert view.measures["screen.gain"] == honest.measures["screen.gain"] and view.measures["screen.gain"].value < 10

    toy("mended", OWN, seed=1)
    assert lab.run("mended")[0].measures["screen.gain"].value > 60


def test_a_failed_or_unfinished_replicate_blocks_promotion(lab, toy, monkeypatch):
    toy("x", skill=0)
    lab.run("x")
    assert lab.run("x")[0].next == "editledger promote x"
    monkeypatch.setenv("AGENT_ABORTS", "edit")
    with pytest.raises(Unfinished):
        lab.run("x", replicate=True)
    with pytest.raises(BadInput, match="replicate of x is unfinished"):
        lab.promote("x")

    monkeypatch.delenv("AGENT_ABORTS")
    monkeypatch.setenv("AGENT_FORGETS", "1")
    [view] = lab.run("x", replicate=True)
    assert (view.verdict, view.runs[-1].verdict, view.next) == ("confirmed", "not-confirmed", None)
    with pytest.raises(BadInput, match="failed a replicate"):
        lab.promote("x")


def test_reused_tasks_promote_nothing(lab):
    lab.confirmed("first")
    lab.freeze(lab.edit("x", "contrast", stage=[SCREEN, CONFIRM | {"reuse": True}]))
    lab.outcomes("x", "screen", wins)
    view = lab.outcomes("x", "confirm", wins)
    assert (view.verdict, view.next) == ("confirmed", None) and "reused" in view.labels
    with pytest.raises(BadInput, match="`reused`"):
        lab.promote("x")


READS = {
    "ends": "study.ends([json.loads(line) for line in pathlib.Path(study.options['file']).read_text().splitlines()])",
    "material": "study.material('prompts').read_text()",
}


@pytest.mark.parametrize("way", READS)
def test_a_prompt_that_a_recipe_read_is_spent_as_a_choice_task_too(lab, way):
    prompts = [task["prompt"] for task in questions("c", 60)]
    lab.write(
        "choices.jsonl", [{"id": i, "prompt": p, "choices": [" a", " b"], "correct": 0} for i, p in enumerate(prompts)]
    )
    file = lab.write("prompts.jsonl", prompts if way == "ends" else [{"prompt": prompt} for prompt in prompts])
    edit = {
        "options": {"file": str(file)},
        "materials": {"prompts": "materials/prompts.jsonl"} if way != "ends" else {},
    }
    lab.edit("x", "custom", edit=edit, stage=[SCREEN, {"name": "confirm", "tasks": "materials/choices.jsonl"}])
    (lab.root / "ledger/x/recipe.py").write_text(
        "import json, pathlib, torch\nfrom editledger.recipes import *\ndef fit(study):\n"
        + f"    {READS[way]}\n".replace("study.ends(", "study.inputs(study.ends(").replace("()])", "()]))")
        + "    return Fit({w.path: rescale(unit(torch.ones(64))) for w in study.writers})\n"
    )
    [view] = lab.freeze("x")
    assert any("Only 0 of the 60" in remark for remark in view.freeze["remarks"])
    view = lab.outcomes("x", "screen", wins)
    assert view.next is None and "Too few fresh tasks" in view.obstacle
    with pytest.raises(BadInput, match="Too few fresh tasks"):
        lab.run("x")


def test_copies_frozen_together_never_share_a_task_and_their_attempts_are_counted(lab):
    names = [lab.edit(f"copy{n}", stage=[SCREEN, CONFIRM | {"limit": 60}]) for n in range(3)]
    lab.freeze(names)
    drawn = []
    for name in names:
        lab.outcomes(name, "screen", wins)
        drawn += lab.dry_run(name)[0].tasks
        lab.outcomes(name, "confirm", lambda arm, i: i % 2)
    assert len(drawn) == len(set(drawn)) == 180
    assert all("were tried 3 times, and 3 of those met fresh tasks" in page(lab, name) for name in names)


def test_a_merge_that_undermines_a_champion_is_told_everywhere(lab, tmp_path):
    shutil.copytree(lab.root, tmp_path / "branch")
    other = Lab(tmp_path / "branch", lab.model)
    other.freeze(other.edit("theirs", "contrast", stage=BOTH))
    other.outcomes("theirs", "screen", wins)
    other.outcomes("theirs", "confirm", lambda arm, i: i % 2)
    lab.confirmed("ours")
    lab.promote("ours")
    lab.freeze(lab.edit("child", "keyed-write", base={"generation": 1}))
    assert not status_of(lab, "ours").doubts and not lab.status().champions[0].doubts

    for folder in ("ledger/theirs", "materials/frozen"):
        shutil.copytree(other.root / folder, lab.root / folder, dirs_exist_ok=True)
    assert "undermined" in status_of(lab, "ours").labels
    assert "no longer fresh" in lab.status().champions[0].doubts[0]
    assert "no longer fresh" in page(lab, "ours") and "stacks on ours" in page(lab, "child")


def test_aborting_a_noisy_run_gives_no_finished_arm_a_second_draw(lab, toy, monkeypatch):
    toy("x", seed=1)
    monkeypatch.setenv("AGENT_ABORTS", "reference2")
    seen = []
    for luck in range(3):
        monkeypatch.setenv("AGENT_LUCK", str(luck))
        with pytest.raises(Unfinished):
            lab.run("x")
        seen.append([row for row in outcomes(lab, "x") if row["arm"] == "edit"])
    monkeypatch.delenv("AGENT_ABORTS")
    [view] = lab.run("x")
    first = next(rows for rows in seen if rows)
    assert len(first) == 120 and [row for row in outcomes(lab, "x") if row["arm"] == "edit"] == first
    assert view.runs[0].restarts == 3 and "Restarts" in page(lab, "x") and lab.verify().ok


@pytest.mark.parametrize("arm", ["reference", "reference2"])
def test_an_outage_of_the_references_is_no_finding(lab, toy, monkeypatch, arm):
    toy("x", seed=1)
    monkeypatch.setenv("AGENT_DOWN", arm)
    with pytest.raises(InvalidRun, match="outage"):
        lab.run("x")
    assert (status_of(lab, "x").verdict, status_of(lab, "x").next) == ("invalid", "editledger run x")
    monkeypatch.delenv("AGENT_DOWN")
    assert abs(lab.run("x")[0].measures["screen.gain"].value) < 10


def test_an_edit_that_errs_where_the_references_do_not_says_so_in_its_headline(lab, toy, monkeypatch):
    toy("x", seed=1)
    monkeypatch.setenv("AGENT_DOWN", "edit")
    [view] = lab.run("x")
    assert view.verdict == "harmful" and view.measures["screen.edit.errors"].value > 0
    assert "error" in lab.command("show", "x").stdout.split("Rule")[0]


def test_an_id_counts_only_within_its_own_set(lab):
    lab.write("first.jsonl", [{"id": i} for i in range(120)])
    lab.write("second.jsonl", [{"id": i} for i in range(200)])
    stages = [
        {"name": "screen", "tasks": "materials/first.jsonl"},
        {"name": "confirm", "tasks": "materials/second.jsonl"},
    ]
    lab.freeze(lab.edit("x", stage=stages))
    lab.outcomes("x", "screen", wins)
    assert len(lab.dry_run("x")[0].tasks) == 200


def test_a_runner_up_is_told_how_to_move_to_the_champion(lab):
    lab.write("pool.jsonl", questions("c", 400))
    lab.confirmed("first")
    lab.confirmed("second", recipe="contrast")
    lab.promote("first")
    assert status_of(lab, "second").next == lab.show("second").next == "editledger new second-g1 --from second"
    assert lab.status().queue == {"stale": ["second"]}
    assert lab.command("new", "second-g1", "--from", "second").returncode == 0
    assert lab.freeze("second-g1")[0].freeze["champions"] == ["first"]
    assert status_of(lab, "second").next is None


def test_a_new_entry_starts_on_the_champion_and_one_that_does_not_is_told(lab, base):
    lab.confirmed("first")
    lab.promote("first")
    lab.new("next", template="contrast", model=lab.model)
    lab.new("elsewhere", template="contrast", model=str(base("gpt2")))
    assert lab.show("next").spec["base"]["generation"] == 1 and "generation" not in lab.show("elsewhere").spec["base"]
    [view] = lab.freeze(lab.edit("behind", "contrast", stage=BOTH))
    assert any("measured, but not promoted" in remark for remark in view.freeze["remarks"])


def test_a_withdrawn_champion_is_named_by_all_that_stack_on_it(lab, tmp_path):
    lab.write("pool.jsonl", questions("c", 400))
    lab.confirmed("first")
    lab.promote("first")
    lab.confirmed("second", recipe="contrast", base={"generation": 1})
    lab.promote("second")
    lab.withdraw("first", "Its pool had leaked.")
    doubts = ["It stacks on first, which is withdrawn."]
    assert lab.export("second", tmp_path / "out").doubts == status_of(lab, "second").doubts == doubts
    assert lab.status().champions[-1].doubts == doubts and doubts[0] in page(lab, "second")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["freeze"], "Missing argument"),
        (["show", "x", "--mardown"], "--mardown"),
        (["fly"], "fly"),
        (["run"], "--queue"),
    ],
)
def test_a_usage_error_is_complete_under_json(lab, words, cause):
    done = lab.command(*words, "--json")
    assert done.returncode == json.loads(done.stdout)["status"] == 2 and cause in json.loads(done.stdout)["error"]


def test_a_set_cannot_be_changed_under_its_name(lab, toy):
    editledger.policy(workspace=lab.root)
    script = lab.root / "agent.py"
    honest = script.read_text()
    script.write_text(honest + "# mended\n")
    with pytest.raises(CheckFailed, match=r"agent\.py has changed since the policy fixed the set screen_v1"):
        toy("x", seed=1)

    script.write_text(honest)
    toy("x", seed=1)
    policy = lab.root / "policy.toml"
    policy.write_text(policy.read_text().replace("limit = 400", "limit = 40"))
    with pytest.raises(BadInput, match="frozen on the set pool_v1, and its table has changed"):
        lab.policy()


def test_an_outage_is_seen_through_shards_that_are_too_small_to_show_it(lab, toy, monkeypatch):
    (lab.root / "policy.toml").unlink()
    lab.write("few.jsonl", [{"id": number} for number in range(4)])
    stage = {"name": "screen"} | world.SCREEN | {"tasks": "materials/few.jsonl", "shard_size": 2}
    toy("x", {"stage": [stage]}, seed=1)
    monkeypatch.setenv("AGENT_DOWN", "reference")
    with pytest.raises(InvalidRun, match="outage"):
        lab.run("x")
    assert status_of(lab, "x").verdict == "invalid"


def test_an_outage_after_a_stop_throws_away_nothing_that_was_seen(lab, toy, monkeypatch):
    toy("x", seed=1)
    monkeypatch.setenv("AGENT_ABORTS", "reference2")
    with pytest.raises(Unfinished):
        lab.run("x")
    monkeypatch.delenv("AGENT_ABORTS")
    monkeypatch.setenv("AGENT_DOWN", "reference")
    with pytest.raises(InvalidRun):
        lab.run("x")
    monkeypatch.delenv("AGENT_DOWN")
    [view] = lab.run("x")
    assert [(run.restarts, bool(run.rule)) for run in view.runs] == [(2, True)]


@pytest.mark.parametrize(("author", "fresh"), [("tests", False), ("another", True)])
def test_what_an_authors_other_draft_was_tuned_on_is_spent(lab, author, fresh):
    lab.write("seen.jsonl", [task | {"reply": " rain, bread. The train.<eos>"} for task in questions("c", 200)])
    lab.fit(lab.edit("scout", "keyed-write", edit={"transcripts": "materials/seen.jsonl"}, author=author))
    [view] = lab.freeze(lab.edit("x", "contrast", stage=BOTH))
    assert any("Only 0 of the 200" in remark for remark in view.freeze["remarks"]) != fresh
    assert (lab.outcomes("x", "screen", wins).next == "editledger run x") == fresh


def test_twins_from_two_branches_are_one_family(lab, tmp_path):
    other = Lab(shutil.copytree(lab.root, tmp_path / "branch"), lab.model)
    other.freeze(other.edit("a", stage=BOTH))
    lab.freeze(lab.edit("b", stage=BOTH))
    for folder in ("ledger/a", "materials/frozen"):
        shutil.copytree(other.root / folder, lab.root / folder, dirs_exist_ok=True)
    drawn = []
    for name in "ab":
        lab.outcomes(name, "screen", wins)
        drawn += lab.dry_run(name)[0].tasks
        view = lab.outcomes(name, "confirm", lambda arm, i: i % 2)
    assert len(set(drawn)) == 200 and view.attempts.entries == ["a", "b"]


def test_next_names_no_step_that_the_entrys_own_state_would_refuse(lab):
    lab.confirmed("x")
    entry = lab.root / "ledger/x/entry.toml"
    entry.write_text(entry.read_text() + "# a later thought\n")
    assert status_of(lab, "x").next is None and not lab.status().queue

    tasks = [task | {"group": f"g{number % 8}"} for number, task in enumerate(questions("g", 80))]
    lab.write("grouped.jsonl", tasks)
    lab.write("half.jsonl", [task for task in tasks if task["group"] < "g4"])
    stages = [SCREEN | {"tasks": "materials/half.jsonl"}, CONFIRM | {"tasks": "materials/grouped.jsonl", "limit": 40}]
    lab.freeze(lab.edit("y", "contrast", stage=stages))
    view = lab.outcomes("y", "screen", wins)
    assert view.next is None and "4 independent groups" in view.obstacle


def test_a_stale_entry_is_not_mistaken_for_its_own_successor(lab):
    lab.confirmed("first")
    lab.promote("first")
    lab.freeze(lab.edit("x-g0", "contrast", base={"generation": 1}, stage=BOTH))
    lab.withdraw("first", "Its pool had leaked.")
    assert status_of(lab, "x-g0").next == "editledger new x-g0-2 --from x-g0"
