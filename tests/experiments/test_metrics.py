"""A stage judges any per-task number, in any unit and either direction, and breaks it down."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from scipy import stats

import editledger
import tiny
from editledger import BadInput
from lab import CONFIRM, SCREEN, questions, write_lines
from references import ids


def compared(folder, reference, edit, column="score", about=lambda i: {}, **options):
    files = [
        write_lines(folder / f"{arm}.jsonl", [{"id": i, column: value, **about(i)} for i, value in enumerate(values)])
        for arm, values in (("reference", reference), ("edit", edit))
    ]
    return editledger.compare(references=files[:1], edit=files[1], metric=column, **options)


@pytest.mark.parametrize("column", ["solved", "score"])
@pytest.mark.parametrize(("shift", "verdict"), [(0.02, "advances"), (-0.02, "harmful")])
def test_a_small_change_on_every_task_is_seen(tmp_path, column, shift, verdict):
    chance = np.random.default_rng(0)
    before = chance.uniform(0.2, 0.8, 120)
    after = before + chance.normal(shift, 0.003, 120)
    result = compared(tmp_path, before, after, column)
    assert result.verdict == verdict
    low, high = stats.ttest_rel(after, before).confidence_interval()
    gain = result.measures["gain"]
    assert (gain.low, gain.high) == pytest.approx((120 * low, 120 * high), abs=0.09)


@given(st.integers(0, 999), st.sampled_from([1e-3, 7, 1000]), st.booleans(), st.floats(-0.3, 0.3))
def test_neither_the_unit_nor_the_direction_changes_a_verdict(tmp_path_factory, seed, unit, binary, shift):
    chance, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("units")
    before, after = chance.normal(size=120), chance.normal(shift, size=120)
    if binary:
        before, after = (before > 0).astype(float), (after > 0).astype(float)
    plain = compared(folder, before, after)
    turned = compared(folder, -unit * before, -unit * after, lower_is_better=True)
    assert turned.verdict == plain.verdict
    assert list(vars(turned.measures["gain"]).values()) == pytest.approx(
        [unit * value for value in vars(plain.measures["gain"]).values()], abs=1e-9
    )


def test_every_behaviour_has_a_paired_interval(tmp_path):
    chance = np.random.default_rng(0)
    seconds = {"reference": chance.normal(300, 80, 400)}
    seconds["edit"] = seconds["reference"] + chance.normal(-5, 10, 400)
    reference, edit = (
        write_lines(tmp_path / f"{arm}.jsonl", [{"id": i, "solved": 1, "seconds": s} for i, s in enumerate(own)])
        for arm, own in seconds.items()
    )
    change = editledger.compare(references=[reference], edit=edit).measures["change.seconds"]
    expected = stats.ttest_rel(seconds["edit"], seconds["reference"]).confidence_interval()
    assert change.low < expected.low < expected.high < change.high  # by its made-up tasks
    assert change.high - change.low < 1.06 * (expected.high - expected.low)


def test_an_error_is_the_worst_value_and_a_blank_is_refused(tmp_path):
    reference = write_lines(tmp_path / "r.jsonl", [{"id": i, "cost": 2 + i} for i in range(5)])
    rows = [{"id": i, "cost": 1 + i} for i in range(4)]
    edit = write_lines(tmp_path / "e.jsonl", [{"id": 4, "error": "timed out"}, *rows])
    result = editledger.compare(references=[reference], edit=edit, metric="cost", lower_is_better=True)
    assert (result.measures["tasks"].value, result.measures["gain"].value) == (5, 4)
    with pytest.raises(BadInput, match="cost"):
        editledger.compare(references=[reference], edit=write_lines(edit, [{"id": 4}, *rows]), metric="cost")


def test_lm_evals_perplexities_are_judged_with_lower_as_better(tmp_path):
    def samples(name, shift):
        rows = [
            {"doc_id": i, "metrics": ["word_perplexity"], "word_perplexity": [-(3 + i / 50 + shift) * 20, 20]}
            for i in range(30)
        ]
        return write_lines(tmp_path / name / "samples_wikitext_2026-01-01T00-00-00.jsonl", rows)

    result = editledger.compare(references=[samples("a", 0)], edit=samples("b", -0.1))
    assert (result.verdict, result.measures["gain"].value) == ("advances", pytest.approx(3))


def test_groups_count_whichever_arm_gives_them(tmp_path):
    reference = write_lines(tmp_path / "r.jsonl", [{"id": i, "solved": 0} for i in range(12)])
    grouped = [{"id": i, "solved": i < 6, "group": f"g{i // 6}"} for i in range(12)]
    gain = editledger.compare(references=[reference], edit=write_lines(tmp_path / "e.jsonl", grouped)).measures["gain"]
    assert (gain.low, gain.high) == (-12, 12)
    write_lines(reference, [row | {"group": "other"} for row in grouped])
    with pytest.raises(BadInput, match="Give a task one group"):
        editledger.compare(references=[reference], edit=tmp_path / "e.jsonl")


def test_compare_breaks_down_by_a_column_with_few_values_or_by_the_one_named(tmp_path):
    def about(i):
        return {"kind": "target" if i < 30 else "locality", "subject": f"s{i % 12}"}

    before, after = [0] * 30 + [1] * 18, [1] * 24 + [0] * 24
    measures = compared(tmp_path, before, after, "solved", about).measures
    assert {name: own.value for name, own in measures.items() if name.startswith("by.")} == {
        "by.kind.locality.tasks": 18,
        "by.kind.locality.gain": -18,
        "by.kind.target.tasks": 30,
        "by.kind.target.gain": 24,
    }
    assert compared(tmp_path, before, after, "solved", about, by="Subject").measures["by.Subject.s0.tasks"].value == 4
    with pytest.raises(BadInput, match=r"no column 'knd'.*Did you mean 'kind'"):
        compared(tmp_path, before, after, "solved", about, by="knd")


def test_a_breakdown_can_be_predicted(lab):
    lab.write("screen.jsonl", [task | {"kind": "ab"[i % 2]} for i, task in enumerate(questions("s", 12))])
    with pytest.raises(BadInput, match=r"Did you mean 'screen.by.kind.[ab].gain'"):
        lab.freeze(lab.edit("x", prediction=[{"measure": "screen.by.kind.c.gain", "low": 1}]))
    lab.freeze(lab.edit("x", prediction=[{"measure": f"screen.by.kind.{kind}.gain", "low": 1} for kind in "ab"]))
    view = lab.outcomes("x", "screen", lambda arm, i: arm == "edit" and i % 2 == 0)
    assert [(p.value, p.outcome) for p in view.predictions] == [(6, "held"), (0, "missed")]


@pytest.mark.parametrize(
    ("metric", "row", "sign"),
    [
        ("margin", lambda text: {"prompt": text, "choices": [" rose", " fell"], "correct": 0}, 1),
        ("logp", lambda text: {"prompt": text, "continuation": " rose"}, 1),
        (None, lambda text: {"text": text}, -1),
    ],
)
def test_a_local_stage_is_judged_by_a_margin_a_continuation_or_a_loss(lab, base, metric, row, sign):
    texts = [task["prompt"] for task in questions("s", 12)]
    lab.write("screen.jsonl", map(row, texts))
    lab.freeze(lab.edit("x", edit={"size": 0.25}, stage=[SCREEN | ({"metric": metric} if metric else {})]))
    [view] = lab.run("x")

    def log_prob(model, before, text):
        tokens, start = [2, *ids(before + text)], 1 + len(ids(before))
        return tiny.plain_log_probs(model, tokens)[range(start - 1, len(tokens) - 1), tokens[start:]]

    def value(model, text):
        if not metric:
            return -float(log_prob(model, "", text).mean())
        return float(
            log_prob(model, text, " rose").sum() - (log_prob(model, text, " fell").sum() if metric == "margin" else 0)
        )

    plain, edited = (
        tiny.plain(base("llama")),
        PeftModel.from_pretrained(tiny.plain(base("llama")), lab.root / "edits/x"),
    )
    expected = sign * sum(value(edited, text) - value(plain, text) for text in texts)
    assert view.measures["screen.gain"].value == pytest.approx(expected, abs=1e-3)
    assert abs(expected) > 0.01
    assert f"the edit moved {metric or 'loss'} by" in lab.command("show", "x").stdout
    assert lab.verify().ok


def test_replies_can_be_judged_by_their_length_with_no_answers(lab):
    lab.write("screen.jsonl", [{"prompt": task["prompt"]} for task in questions("s", 12)])
    lab.freeze(lab.edit("x", stage=[SCREEN | {"metric": "tokens"}]))
    [view] = lab.run("x")
    tokens = {arm: view.measures[f"screen.{arm}.tokens"].value for arm in ("reference", "edit")}
    assert view.measures["screen.gain"].value == pytest.approx(12 * (tokens["reference"] - tokens["edit"]))
    assert "screen.edit.solved" not in view.measures


def test_a_harnesss_column_is_confirmed_by_import(lab):
    stages = [stage | {"metric": "seconds", "better": "lower"} for stage in (SCREEN, CONFIRM)]
    lab.write("screen.jsonl", [{"id": f"s{i}"} for i in range(30)])
    lab.write("pool.jsonl", [{"id": f"c{i}"} for i in range(200)])
    lab.freeze(lab.edit("x", stage=stages))

    def seconds(arm, i):
        return 100 + i - 9 * (arm == "edit") + random.Random(f"{arm} {i}").gauss(0, 3)

    assert lab.outcomes("x", "screen", lambda arm, i: True, seconds=seconds).verdict == "advances"
    view = lab.outcomes("x", "confirm", lambda arm, i: True, seconds=seconds)
    assert view.verdict == "confirmed"
    assert view.measures["confirm.change.seconds"].value == pytest.approx(-9, abs=2)
    assert json.loads(lab.command("power", "x", "--json").stdout)[1]["unit"] == "standard deviations"


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"stage": [SCREEN | {"metric": "margin"}]}, "have no metric 'margin'"),
        ({"prediction": [{"measure": "screen.edit.margin", "low": 0}]}, "cannot measure"),
        ({"stage": [SCREEN | {"by": ["kind"]}]}, "no column 'kind'"),
    ],
)
def test_what_replies_cannot_measure_is_refused_at_the_freeze(lab, tables, message):
    with pytest.raises(BadInput, match=message):
        lab.freeze(lab.edit("x", **tables))
