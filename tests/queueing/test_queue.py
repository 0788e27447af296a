"""The queue, and what authors are given."""

import json
import subprocess
import sys

import pytest

import editledger
from editledger.record.predictions import score
from editledger.schema.entry import Prediction
from editledger.schema.measures import Measure
from lab import ROOT, SCREEN, questions
from programme import world


def told(steps):
    return [(step.action, step.stage, step.entries) for step in steps]


def tool(*words):
    done = subprocess.run([sys.executable, "-m", *words], cwd=ROOT / "tools", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_queue_batches_what_can_share_references_and_promotes_only_if_told(lab):
    (lab.root / "policy.toml").write_text("[queue]\nbatch = 2\n")
    lab.confirmed("waits")
    lab.write("ids.jsonl", [{"id": "only"}])
    lab.freeze([lab.edit("a"), lab.edit("other", stage=[SCREEN | {"max_tokens": 2}]), lab.edit("b"), lab.edit("c")])
    lab.freeze(lab.edit("outside", stage=[{"name": "screen", "tasks": "materials/ids.jsonl"}]))
    lab.edit("draft")
    assert lab.status().queue == {"promote": ["waits"], "screen": ["a", "other", "b", "c"], "blocked": ["outside"]}

    steps = lab.run_queue()
    assert told(steps) == [
        ("ran", "screen", ["a", "b"]),
        ("ran", "screen", ["other"]),
        ("ran", "screen", ["c"]),
        ("skipped", "screen", ["outside"]),
    ]
    assert [step.batch[:4] for step in steps[:3]] == ["b002", "b003", "b004"]
    assert lab.show("b").runs[0].batch == steps[0].batch and lab.show("waits").state == "done"
    assert told(lab.run_queue()) == [("skipped", "screen", ["outside"])]


def test_an_entry_that_fails_holds_up_no_other(lab):
    (lab.root / "ledger/bad").mkdir()
    (lab.root / "ledger/bad/scorer.py").write_text("def score(task, reply):\n    raise KeyError('oops')\n")
    lab.freeze([lab.edit("bad", stage=[SCREEN | {"scorer": "scorer.py:score"}]), lab.edit("good")])
    done = lab.command("run", "--queue", "--json")
    failed, ran = json.loads(done.stdout)
    assert (done.returncode, failed["action"], ran["entries"]) == (1, "failed", ["good"]) and "oops" in failed["reason"]


def test_a_watching_queue_takes_entries_as_they_arrive(lab):
    lab.freeze(lab.edit("first"))
    arrivals = ["second"]

    def while_waiting(what, *_):
        if what == "Waiting for entries" and arrivals:
            lab.freeze(lab.edit(arrivals.pop()))

    steps = lab.watch_queue(progress=while_waiting)
    assert told([next(steps), next(steps)]) == [("ran", "screen", ["first"]), ("ran", "screen", ["second"])]


def test_a_killed_queue_loses_nothing_and_two_run_no_shard_twice():
    assert "3 kills" in tool("programme.kills", "--kills", "3", "--useless", "1")


def test_a_short_programme_crowns_its_good_ideas_and_no_other():
    found = json.loads(tool("programme", "--entries", "10", "--good", "2", "--cheats", "4", "--rounds", "1"))
    assert sorted(found["champions"]) == ["good-0", "good-1"] and found["outcomes"]["vandal"]["side-effects"]


def test_a_harnesss_transcripts_are_kept_shown_and_spend_their_tasks_in_the_next_fit(lab, toy):
    [view] = lab.run(toy("x", skill=0))
    flip = next(flip for flip in view.runs[0].flips if flip.won)
    assert flip.prompt == f"Mend {flip.task}." and flip.edit.endswith("They pass.") and "pass" not in flip.reference

    gathered = lab.transcripts("x")
    assert gathered.count == 120 and lab.verify().ok
    protocol = '[kind.turn]\nstart = true\n[kind.comma]\nat = ["."]\n'
    (lab.root / "materials/turns.toml").write_text(protocol)
    edit = {"transcripts": gathered.path, "protocol": "materials/turns.toml"}
    lab.freeze(lab.edit("next", "custom", edit=edit, stage=world.STAGES[:1]))
    assert lab.run("next")[0].measures["screen.untouched_tasks"].value == 0


def test_status_of_a_hundred_entries_fits_in_twenty_kilobytes(lab):
    lab.confirmed("an-entry-with-a-usual-name")
    for number in range(99):
        lab.edit(f"an-entry-with-a-long-name-{number}", title="Сдвиг подпространства " * 9)
    survey = json.loads(lab.command("status", "--json").stdout)
    assert len(survey["tried"]) == 100 and len(json.dumps(survey)) < 20_000
    assert survey["tried"][-1]["result"] == "confirmed +10/10"


def test_fresh_tasks_are_counted_anew_after_a_run_and_when_the_pool_grows(lab):
    lab.confirmed("x")
    assert [(pool.fresh, pool.tasks) for pool in lab.status().pools] == [(100, 200)]
    lab.write("pool.jsonl", questions("c", 300))
    assert [(pool.fresh, pool.tasks) for pool in lab.status().pools] == [(200, 300)]
    lab.confirmed("y", recipe="contrast")
    assert lab.status().pools[0].fresh == 100


def test_init_writes_a_page_for_authors_and_keeps_the_users_own(tmp_path):
    page = editledger.init(tmp_path) / "AGENTS.md"
    assert "editledger status" in page.read_text() and len(page.read_text().splitlines()) < 50
    page.write_text("Ours.")
    editledger.init(tmp_path)
    assert page.read_text() == "Ours."


@pytest.mark.parametrize(("gains", "value", "outcome"), [([1, -2, 0], -2, "held"), ([1, 4, -2], 4, "missed")])
def test_a_prediction_about_all_controls_is_held_against_the_worst(gains, value, outcome):
    measures = {f"screen.control{n}.gain": Measure(gain) for n, gain in enumerate(gains, 1)}
    scored = score(Prediction(measure="screen.controls.gain", low=-3.0, high=3.0), measures)
    assert (scored.value, scored.outcome) == (value, outcome)


def test_an_entrys_approximations_reasons_and_forerunner_are_on_its_page(lab):
    lab.freeze(lab.edit("old"))
    prediction = {"measure": "screen.controls.gain", "low": -99, "high": 99, "reason": "They carry no idea."}
    lab.freeze(lab.edit("x", replaces="old", approximations=["Only rank 2."], prediction=[prediction]))
    assert lab.run("x")[0].predictions[0].outcome == "held"
    page = lab.command("show", "x", "--markdown").stdout
    assert all(words in page for words in ("They carry no idea", "Only rank 2", "Replaces"))
