"""Imported outcomes through the rules: screens, confirmations, freshness, champions and predictions."""

import json
import os
import shutil

import numpy as np
import pytest
from peft import PeftModel

import editledger
import tiny
from editledger import BadInput
from editledger.adapters.directions import read_directions
from editledger.adapters.lora import read_lora
from editledger.execution.local import Local
from editledger.models.checkpoint import Checkpoint
from lab import CONFIRM, SCREEN, SHARED, questions, write_lines
from recorded import by_arm, rows_of
from references import chat, dense, greedy

# reference, reference2, edit, and how many tasks went so
EXAMPLE = [(1, 1, 0)] * 12 + [(1, 0, 0)] * 4 + [(1, 0, 1)] * 2 + [(0, 1, 1)] * 5 + [(1, 1, 1)] * 55 + [(0, 0, 0)] * 42
COLUMN = {"reference": 0, "reference2": 1, "edit": 2}
BOTH = [SCREEN, CONFIRM | {"limit": 100}]


def example(arm, i):
    return EXAMPLE[i][COLUMN.get(arm, 0)]


def edit_alone(arm, i):
    return arm == "edit"


def test_the_example_agents_counts_are_harmful_and_miss_their_prediction(lab):
    lab.write("screen.jsonl", [{"instance_id": f"repo-{i}"} for i in range(120)])
    lab.freeze(
        lab.edit("x", stage=[SCREEN | {"controls": 0}], prediction=[{"measure": "screen.gain", "low": 1, "high": 13}])
    )
    assert lab.show("x").predictions[0].outcome == "not measured"
    view = lab.outcomes("x", "screen", example)
    values = {name.removeprefix("screen."): measure.value for name, measure in view.measures.items()}
    assert [values[f"{arm}.solved"] for arm in COLUMN] == [73, 72, 62]
    assert [values[name] for name in ("gain", "reference_only", "edit_only", "reference_disagreement")] == [
        -10.5,
        16,
        5,
        11,
    ]
    assert (view.measures["screen.gain"].low, view.measures["screen.gain"].high) == pytest.approx((-18.5, -3.5), abs=1)
    assert round(values["exact_p"], 4) == 0.0266
    assert (view.verdict, view.labels, view.predictions[0].outcome) == ("harmful", ["imported"], "missed")
    assert lab.verify().ok


@pytest.mark.parametrize(("gain", "verdict"), [(3, "advances"), (2, "no-gain"), (-5, "no-gain"), (-6, "harmful")])
def test_the_screens_bars(tmp_path, gain, verdict):
    reference, edit = (
        write_lines(tmp_path / f"{n}.jsonl", [{"id": i, "solved": i < n} for i in range(120)]) for n in (60, 60 + gain)
    )
    assert editledger.compare(references=[reference], edit=edit).verdict == verdict


def test_every_prediction_of_the_example_page_can_be_written_and_scored(lab):
    behaviours = {
        "deep": "mean",
        "malformed": "sum",
        "patched": {"column": "patch_chars", "aggregate": "count"},
        "seconds": "median",
    }
    stage = [SCREEN | {"controls": 1, "behaviours": behaviours}]
    lab.freeze(lab.edit("earlier", stage=stage))
    lab.outcomes("earlier", "screen", edit_alone, malformed=lambda arm, i: 10)
    fraction = {"versus": "references", "change": "fraction"}
    predictions = [
        {"measure": "screen.edit.deep", **fraction, "low": -0.38, "high": -0.22},
        {"measure": "screen.edit.malformed", "versus": "earlier", "change": "fraction", "high": -0.7},
        {"measure": "screen.edit.errors", "versus": "references", "high": 0},
        {"measure": "screen.edit.patched", "versus": "references", "low": 6, "high": 13},
        {"measure": "screen.control1.deep", **fraction, "low": -0.06, "high": 0.06},
        {"measure": "screen.control1.gain", "low": -5, "high": 4},
        {"measure": "screen.edit.malformed", "high": 60, "falsifier": "Calls stay malformed"},
        {"measure": "screen.over_controls", "low": 4, "falsifier": "The control does as well"},
        {"measure": "screen.edit.seconds", "high": 1},
    ]
    lab.freeze(lab.edit("x", stage=stage, prediction=predictions))
    columns = {
        "deep": lambda arm, i: {"edit": 75, "reference": 90, "reference2": 110}.get(arm, 110),
        "malformed": lambda arm, i: 2,
        "patch_chars": lambda arm, i: 500 * (i < (9 if arm == "edit" else 2)),
    }
    scored = lab.outcomes("x", "screen", lambda arm, i: i < 3 and arm == "edit", **columns).predictions
    assert [p.value for p in scored] == pytest.approx([-0.25, -0.8, 0, 7, 0.1, 0, 24, 3, None])
    assert [p.outcome for p in scored] == ["held"] * 4 + ["missed", "held", "held", "missed", "not measured"]
    assert [p.crosses_batches for p in scored] == [False, True] + [False] * 7


@pytest.mark.parametrize(
    ("solved", "verdict"),
    [
        (edit_alone, "confirmed"),
        (lambda arm, i: arm in ("edit", "placebo7"), "not-specific"),
        (lambda arm, i: i % 2, "not-confirmed"),
        (lambda arm, i: arm != "edit", "harmful"),
    ],
)
def test_the_confirmations_verdicts(lab, solved, verdict):
    lab.freeze(lab.edit("x", stage=[SCREEN, CONFIRM]))
    with pytest.raises(BadInput, match="has not advanced"):
        lab.run("x", stage="confirm")
    lab.outcomes("x", "screen", edit_alone)
    view = lab.outcomes("x", "confirm", solved)
    assert (view.verdict, view.state) == (verdict, "done")
    assert view.measures["confirm.tasks"].value == view.runs[1].details["looks"][-1]["tasks"] < 200
    if verdict != "confirmed":
        with pytest.raises(BadInput, match="Only a confirmed edit"):
            lab.promote("x")


def test_imports_name_missing_and_foreign_tasks_and_never_cross_batches(lab):
    lab.freeze(lab.edit("x"))
    rows = [{"id": task["id"], "solved": 1} for task in questions("s", 12)]

    def take(rows, arm="edit", batch="b"):
        return lab.import_outcomes("x", write_lines(lab.root / "o.jsonl", rows), stage="screen", batch=batch, arm=arm)

    with pytest.raises(BadInput, match="lacks task s0 and has the foreign task other"):
        take([*rows[1:], {"id": "other", "solved": 0}])
    with pytest.raises(BadInput, match="s3"):
        take([*rows, rows[3]])
    assert lab.show("x").state == "frozen"
    assert take(rows).state == take(rows).state == "running"
    assert lab.show("x").next == "editledger import x --stage screen --batch b --arm reference FILE"
    with pytest.raises(BadInput, match="cannot be replaced"):
        take([row | {"solved": 0} for row in rows])
    with pytest.raises(BadInput, match="different batches are never compared"):
        take(rows, "reference", "another")
    with pytest.raises(BadInput, match="is being imported"):
        lab.run("x")


def test_outcomes_that_predate_the_freeze_score_no_prediction_and_promote_nothing(lab, monkeypatch):
    def backdated(path, rows):
        os.utime(write_lines(path, rows), (1e9, 1e9))
        return path

    monkeypatch.setattr("lab.write_lines", backdated)
    view = lab.confirmed("x", prediction=[{"measure": "screen.gain", "low": 1}])
    assert (view.verdict, view.labels) == ("confirmed", ["imported", "retrospective"])
    assert view.predictions[0].outcome == "not measured"
    with pytest.raises(BadInput, match="predate its freeze"):
        lab.promote("x")


def advanced(lab, name, stage=BOTH, **tables):
    lab.freeze(lab.edit(name, stage=stage, **tables))
    lab.outcomes(name, "screen", edit_alone)
    return name


def test_a_confirmation_passes_over_tasks_tuned_on_or_seen_whatever_they_are_called(lab):
    pool = questions("c", 100)
    renamed = [task | {"id": f"renamed{i}"} for i, task in enumerate(questions("s", 12))]
    lab.write("ancestral.jsonl", [{"task": "other-name", "prompt": pool[0]["prompt"], "reply": " a, b. c.<eos>"}])
    lab.freeze(
        lab.edit("ancestor", pretest={"transcripts": "materials/ancestral.jsonl", "text": "materials/families.csv"})
    )
    lab.write("pool.jsonl", [*pool, *renamed, {"id": "fit3", "prompt": "Fitted under this id?", "answers": ["a"]}])
    [cost] = lab.dry_run(advanced(lab, "x", [SCREEN, CONFIRM], builds_on=["ancestor"]))
    assert sorted(cost.tasks) == sorted(task["id"] for task in pool[1:])
    assert cost.tasks != sorted(cost.tasks)


def test_tasks_not_reached_stay_fresh_and_a_pool_can_grow_or_be_reused(lab):
    stages = [SCREEN, CONFIRM | {"limit": 200, "max_tokens": 1}]
    lab.run(advanced(lab, "first", stages, edit={"size": 0}))
    used = {row["task"] for row in rows_of(lab, lab.show("first"))}
    assert 0 < len(used) < 100
    fresh = lab.dry_run(advanced(lab, "second", stages))[0].tasks
    assert set(fresh) == {task["id"] for task in questions("c", 200)} - used
    assert "fewer tasks than planned" in lab.outcomes("second", "confirm", edit_alone).labels

    with pytest.raises(BadInput, match=r"Too few fresh tasks remain in materials/pool.jsonl: 0 of 200"):
        lab.run(advanced(lab, "third", stages))
    reusing = advanced(lab, "reusing", [SCREEN, stages[1] | {"reuse": True}])
    assert lab.outcomes(reusing, "confirm", edit_alone).labels == ["reused", "imported"]
    lab.write("pool.jsonl", questions("c", 200) + questions("new", 200))
    [view] = lab.run("third")
    assert view.labels == ["pool grown since the freeze", "imported"]
    assert all(row["task"].startswith("new") for row in rows_of(lab, view))
    assert lab.verify().ok


def test_tasks_are_spent_by_a_custom_material_a_log_a_pair_or_a_deleted_draft(lab):
    pool = questions("c", 100)
    turns = [{"role": "system", "content": "Hi"}, {"role": "user", "content": pool[2]["prompt"]}]
    lab.write("pool.jsonl", pool), lab.write("extra.jsonl", [{"prompt": task["prompt"]} for task in pool[:2]])
    lab.write("logs.jsonl", [{"task": "log", "messages": [*turns, {"role": "assistant", "content": "Yes."}]}])
    lab.write("more.jsonl", [{"id": "pair", "positive": pool[3]["prompt"], "negative": "Other"}])
    materials = {name: f"materials/{name}.jsonl" for name in ("extra", "logs", "more")}
    lab.sweep(lab.edit("draft", "custom", edit={"materials": materials}), sizes=[0.01, 0.02])
    lab.new("x", source="draft")
    shutil.rmtree(lab.root / "ledger/draft")
    [cost] = lab.dry_run(advanced(lab, "x"))
    assert sorted(cost.tasks) == sorted(task["id"] for task in pool[4:])
    assert len(lab.show("x").sweeps[0]["variants"]) == 2


def test_large_groups_are_sampled_so_that_a_true_edit_can_pass_and_too_few_are_refused(lab):
    lab.write("screen.jsonl", [task | {"group": "0"} for task in questions("s", 12)])
    lab.write("pool.jsonl", [task | {"group": str(i % 4)} for i, task in enumerate(questions("c", 600))])
    with pytest.raises(BadInput, match="4 independent groups"):
        advanced(lab, "x")
    lab.write("pool.jsonl", [task | {"group": str(i % 12)} for i, task in enumerate(questions("c", 600))])
    view = lab.outcomes(advanced(lab, "x"), "confirm", edit_alone)
    assert view.verdict == "confirmed"
    assert "shares groups with the screen" in view.labels


def test_a_bad_addition_to_the_pool_never_enters_the_plan(lab):
    advanced(lab, "x")
    lab.write(
        "pool.jsonl", [*questions("c", 200), {"id": "long", "prompt": "a", "answers": ["b"], "max_tokens": 10**6}]
    )
    assert "pool grown since the freeze" not in lab.outcomes("x", "confirm", edit_alone).labels


def test_an_import_needs_every_frozen_sample_and_may_follow_a_run_that_measured_nothing(lab, monkeypatch):
    lab.freeze(lab.edit("x", stage=[SCREEN | {"samples": 2, "temperature": 1.0}]))
    monkeypatch.setattr(Local, "prove_live", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        lab.run("x")
    rows = [{"id": task["id"], "sample": sample, "solved": 1} for task in questions("s", 12) for sample in (0, 1)]
    where = {"stage": "screen", "batch": "b", "arm": "edit"}
    with pytest.raises(BadInput, match="Task s0 has 1 samples in the edit, where every arm needs 2"):
        lab.import_outcomes("x", lab.write("o.jsonl", rows[1:]), **where)
    assert [run.source for run in lab.import_outcomes("x", lab.write("o.jsonl", rows), **where).runs] == [
        "local",
        "imported",
    ]
    assert lab.verify().ok


def test_a_screen_that_overlaps_the_fit_also_gives_the_gain_on_untouched_tasks(lab):
    lab.write("screen.jsonl", questions("fit", 4) + questions("s", 8))
    lab.freeze(lab.edit("x"))
    measures = lab.outcomes("x", "screen", lambda arm, i: arm == "edit" and i < 5).measures
    assert [measures[f"screen.{name}"].value for name in ("gain", "untouched_tasks", "untouched_gain")] == [5, 8, 1]


def test_later_entries_are_fitted_on_the_champion_stack_on_it_and_meet_it_as_their_reference(lab, base, tmp_path):
    lab.freeze(lab.edit("slow", stage=BOTH, edit={"size": 0.1, "rank": 1}))
    lab.confirmed("first", edit={"size": 0.1})
    assert lab.promote("first").generation == 1
    lab.outcomes("slow", "screen", edit_alone), lab.outcomes("slow", "confirm", edit_alone)
    with pytest.raises(BadInput, match="frozen on generation 0, but the champion is now first"):
        lab.promote("slow")

    lab.new("second", source="first")
    [frozen] = lab.freeze("second")
    assert (frozen.spec["base"]["generation"], frozen.freeze["champions"]) == (1, ["first"])
    assert frozen.freeze["champion_overlap"]["dose"] > 1.7
    first, second = (
        read_directions(lab.root / f"ledger/{name}/directions.safetensors") for name in ("first", "second")
    )
    assert not np.allclose(
        first["model.layers.3.mlp.down_proj"].weights, second["model.layers.3.mlp.down_proj"].weights, atol=1e-3
    )

    replies = by_arm(rows_of(lab, lab.run("second")[0]))
    lab.export("second", tmp_path / "stacked")
    for arm, folder in (("reference", lab.root / "edits/first"), ("edit", tmp_path / "stacked")):
        model = PeftModel.from_pretrained(tiny.plain(base("llama")), folder)
        assert replies[arm] == [
            tiny.tokenizer().decode([t for t in greedy(model, chat(q["prompt"]), 6) if t != 1])
            for q in questions("s", 12)
        ]
    parts = [
        read_lora(folder, Checkpoint(base("llama")))
        for folder in (tmp_path / "stacked", lab.root / "edits/first", lab.root / "edits/second")
    ]
    for path in parts[0]:
        np.testing.assert_allclose(dense(parts[0][path]), dense(parts[1][path]) + dense(parts[2][path]), atol=1e-12)


def test_the_freeze_reports_a_near_duplicate_with_its_verdict(lab):
    lab.freeze([lab.edit("earlier"), lab.edit("opposite", edit={"gain": -1}), lab.edit("unrelated", "contrast")])
    lab.outcomes("earlier", "screen", lambda arm, i: arm != "edit")
    [near] = lab.freeze(lab.edit("x", edit={"size": 0.05}))[0].freeze["near_duplicates"]
    assert near == {"entry": "earlier", "cosine": pytest.approx(1, abs=1e-3), "verdict": "harmful"}


def test_the_freeze_records_power_from_the_ledgers_own_noise(lab):
    assert lab.freeze(lab.edit("first"))[0].freeze["power"][0]["source"] == "assumed"
    lab.outcomes("first", "screen", lambda arm, i: arm == "reference2" and i < 3)
    [power] = lab.freeze(lab.edit("x"))[0].freeze["power"]
    assert (power["disagreement"], power["source"], power["tasks"]) == (0.25, "recorded in 1 stage", 12)


def test_a_column_named_gain_hides_no_measure(tmp_path):
    file = write_lines(tmp_path / "o.jsonl", [{"id": 1, "solved": 1, "gain": 7}])
    measures = editledger.compare(references=[file], edit=file, controls=[file]).measures
    assert (measures["control1.gain"].value, measures["control1.gain_column"].value) == (0, 7)


def test_errors_stay_in_the_denominator_and_samples_are_averaged(tmp_path):
    reference = write_lines(tmp_path / "r.jsonl", [{"id": i, "solved": i < 8, "error": i >= 8} for i in range(10)])
    edit = write_lines(
        tmp_path / "e.jsonl", [{"id": i, "sample": s, "solved": s > 0} for i in range(10) for s in range(4)]
    )
    measures = editledger.compare(references=[reference], edit=edit).measures
    assert [measures[name].value for name in ("tasks", "reference.solved", "reference.errors", "edit.solved")] == [
        10,
        8,
        2,
        7.5,
    ]


@pytest.mark.skipif(not SHARED.exists(), reason="needs the public files")
def test_compare_on_public_files_without_torch(lab):
    swe = SHARED / "swebench"
    arms = [
        "--reference",
        swe / "baseline_100.json",
        "--edit",
        f"{swe}/graphrag_first50.json,{swe}/graphrag_next50.json",
    ]
    done = lab.command("compare", *arms, "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    values = {name: measure["value"] for name, measure in json.loads(done.stdout)["measures"].items()}
    assert [values[name] for name in ("tasks", "reference.solved", "edit.solved", "reference_only", "edit_only")] == [
        100,
        9,
        27,
        3,
        21,
    ]
    assert values["exact_p"] == pytest.approx(0.000277, abs=5e-7)
    assert "editledger.experiments.edit.rules.version1" in done.stderr and " torch" not in done.stderr

    first, second = sorted(SHARED.glob("lm_eval/samples_gsm8k*"))
    assert editledger.compare(references=[first], edit=second).measures["gain"].value == 1
    with pytest.raises(BadInput, match="foreign tasks 4, 5"):
        editledger.compare(
            references=[SHARED / "inspect/data_arc_qwen.json"], edit=SHARED / "inspect/data_arc_sonnet.json"
        )
