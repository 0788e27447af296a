"""The operator's terms: what an entry takes from them, and what a champion must pass."""

import json
import shutil

import pytest
import tomlkit

from editledger import BadInput, CheckFailed
from lab import CONFIRM, SCREEN, questions
from programme import world

SETS = {
    "screen_v1": {"stage": "screen", "tasks": "materials/ids.jsonl"},
    "pool_v1": {"stage": "confirm", "tasks": "materials/more-ids.jsonl", "limit": 100},
}
TERMS = {"screen": "screen_v1", "confirm": "pool_v1"}


def set_policy(lab, **tables):
    lab.write("ids.jsonl", [{"id": i} for i in range(20)])
    lab.write("more-ids.jsonl", [{"id": i} for i in range(300)])
    (lab.root / "policy.toml").write_text(tomlkit.dumps({"set": SETS, "champion": TERMS} | tables))


def through(lab, name, stage=world.STAGES, **tables):
    lab.freeze(lab.edit(name, stage=stage, **tables))
    lab.outcomes(name, "screen", lambda arm, i: arm == "edit")
    return lab.outcomes(name, "confirm", lambda arm, i: arm == "edit")


def test_an_entry_takes_a_set_by_its_name_which_is_shown_everywhere(lab):
    set_policy(lab)
    view = through(lab, "x")
    assert [run.set for run in view.runs] == ["screen_v1", "pool_v1"] and view.spec["stage"][1]["limit"] == 100
    assert lab.promote("x").generation == 1 and lab.verify().ok
    assert [(pool.path, pool.fresh) for pool in lab.status().pools] == [("pool_v1", 200)]
    assert "pool_v1" in lab.site().index.read_text() and "screen_v1" in lab.command("show", "x").stdout


def test_a_draft_that_names_sets_has_a_page(lab):
    set_policy(lab)
    lab.new("x", template="contrast", model=lab.model)
    view = lab.show("x")
    assert view.spec["stage"] == world.STAGES and not view.mistake
    assert lab.command("show", "x").returncode == 0 and not lab.site().failing


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        ({"set": "screen_v2"}, "no set 'screen_v2'. Did you mean 'screen_v1'"),
        ({"set": "pool_v1"}, "is for a confirm stage"),
        ({"set": "screen_v1", "advance": 1}, "`advance` is for policy.toml to set"),
        ({"set": "screen_v1", "tasks": "materials/screen.jsonl"}, "`tasks` is for policy.toml to set"),
    ],
)
def test_an_entry_cannot_bend_a_set(lab, stage, cause):
    set_policy(lab)
    with pytest.raises(BadInput, match=cause):
        lab.freeze(lab.edit("x", stage=[{"name": "screen"} | stage]))


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"champion": {"confirm": "screen_v1"}}, "no confirm set"),
        ({"champion": {"accept": ["no-gain"]}}, r"policy\.toml, line \d+: `champion\.accept"),
        ({"queue": {"batches": 3}}, "batch"),
        ({"base": {"dtyp": "float32"}}, "dtyp"),
        ({"guardrail": [{"name": "g", "tasks": "materials/none.jsonl"}]}, "no file materials/none.jsonl"),
        ({"guardrail": [{"name": "g", "tasks": "materials/ids.jsonl", "scorer": "s.py:f"}]}, "Keep it in materials/"),
    ],
)
def test_a_slip_in_the_policy_is_named_and_not_recorded(lab, tables, cause):
    set_policy(lab, **tables)
    with pytest.raises(BadInput, match=cause):
        lab.policy()
    assert lab.verify().events == 0


def test_a_champion_must_have_taken_the_policys_sets_guardrails_and_base(lab):
    set_policy(lab)
    view = lab.confirmed("own")
    assert view.verdict == "confirmed" and view.next is None and "takes the set" in view.freeze["remarks"][-1]
    with pytest.raises(BadInput, match="screen takes the set screen_v1"):
        lab.promote("own")

    through(lab, "x", recipe="contrast")
    lab.write("more.jsonl", questions("g", 70))
    for tables, cause in [
        ({"guardrail": [{"name": "more", "tasks": "materials/more.jsonl"}]}, "not frozen with the guardrail more"),
        ({"champion": TERMS | {"placebos": 39}}, "faces 39 placebos, and x has 19"),
        ({"base": {"dtype": "bfloat16"}}, "dtype = 'bfloat16'"),
    ]:
        set_policy(lab, **tables)
        assert lab.show("x").next is None
        with pytest.raises(BadInput, match=cause):
            lab.promote("x")
    set_policy(lab)
    assert lab.promote("x").generation == 1


def test_outcomes_from_outside_do_not_stand_in_for_a_set_that_runs_here(lab):
    sets = {
        "screen_v1": {"stage": "screen", "tasks": SCREEN["tasks"]},
        "pool_v1": {"stage": "confirm", "tasks": CONFIRM["tasks"]},
    }
    set_policy(lab, set=sets)
    assert through(lab, "x").verdict == "confirmed"
    with pytest.raises(BadInput, match="`imported`"):
        lab.promote("x")


def test_less_than_confirmed_is_accepted_only_through_the_policy_and_the_page_says_so(lab):
    set_policy(lab, champion=TERMS | {"placebos": 0})
    assert through(lab, "x").verdict == "improved"
    with pytest.raises(BadInput, match="Only a confirmed edit"):
        lab.promote("x")
    set_policy(lab, champion=TERMS | {"placebos": 0, "accept": ["improved"]})
    assert lab.show("x").next == "editledger promote x" and lab.promote("x").generation == 1
    assert "only because the policy accepts `improved`" in lab.command("show", "x").stdout


def test_each_change_of_the_policy_is_an_event_that_cannot_be_dropped(lab):
    set_policy(lab)
    lab.policy()
    lab.freeze(lab.edit("x", stage=world.STAGES))
    (lab.root / "policy.toml").unlink()
    assert lab.policy()["file"] is None and lab.policy() == lab.status().policy
    events = sorted((lab.root / "ledger/.policy/record").iterdir())
    assert [bool(json.loads(event.read_text())["data"]["file"]) for event in events] == [True, False]
    assert lab.verify().ok
    shutil.rmtree(lab.root / "ledger/.policy")
    assert "of ledger/.policy, which is gone" in lab.verify().problems[0]


def test_the_policys_guardrail_and_scorer_are_frozen_with_each_entry(lab):
    scorer = lab.root / "materials/judge.py"
    scorer.write_text("def score(task, reply):\n    return True\n")
    lab.write("more.jsonl", questions("g", 8))
    marked = {"scorer": "materials/judge.py:score", "max_tokens": 2}
    sets = {"screen_v1": {"stage": "screen", "tasks": SCREEN["tasks"]} | marked}
    set_policy(lab, set=sets, champion={}, guardrail=[{"name": "more", "tasks": "materials/more.jsonl"} | marked])
    lab.freeze(lab.edit("x", stage=world.STAGES[:1]))
    scorer.write_text("def score(task, reply):\n    return False\n")
    [view] = lab.run("x")
    assert view.measures["screen.reference.solved"].value == 12 and "screen.guardrail.more" in view.measures
    assert lab.verify().ok


def test_an_entry_cannot_redefine_the_metric_of_a_set_of_texts(lab):
    lab.write("texts.jsonl", [{"id": "t", "continuation": "The train was late"}])
    set_policy(lab, set={"texts": {"stage": "screen", "tasks": "materials/texts.jsonl"}}, champion={})
    stage = {"name": "screen", "set": "texts", "behaviours": {"loss": {"column": "logp"}}}
    with pytest.raises(BadInput, match="'loss' is the metric of texts"):
        lab.freeze(lab.edit("x", stage=[stage]))


def test_an_altered_guardrail_is_not_adopted_with_another_change_and_stops_no_frozen_entry(lab):
    guardrail = [{"name": "more", "tasks": "materials/more.jsonl", "max_tokens": 2}]
    lab.write("more.jsonl", questions("g", 4))
    set_policy(lab, guardrail=guardrail)
    lab.freeze(lab.edit("x"))
    lab.write("more.jsonl", questions("easier", 4))
    with pytest.raises(CheckFailed, match=r"more\.jsonl has changed"):
        lab.policy()

    set_policy(lab, guardrail=guardrail, queue={"batch": 2})
    assert "more.jsonl has changed" in lab.status().policy["error"]
    assert [(step.action, step.entries) for step in lab.run_queue()] == [("failed", []), ("ran", ["x"])]
