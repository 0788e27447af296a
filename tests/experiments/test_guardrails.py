"""An edit that wins its tasks and breaks something else is not confirmed."""

import math

import pytest
from peft import PeftModel

import tiny
from editledger import BadInput, Unfinished
from editledger.experiments.experiment import Experiment
from editledger.formats.tasks import read_passages
from lab import CONFIRM, ROOT, SCREEN, questions, write_lines
from references import ids

BOTH = [SCREEN, CONFIRM | {"limit": 100}]
TEXT = ROOT / "code/editledger/experiments/edit/guardrail-text.txt"
CAPITALS = {"name": "capitals", "tasks": "materials/capitals.jsonl", "margin": 0.05}


def edit_alone(arm, i):
    return arm == "edit"


def perplexity(model):
    losses = []
    for passage in read_passages(TEXT):
        tokens = [2, *ids(passage.continuation)]
        losses += tiny.plain_log_probs(model, tokens)[range(len(tokens) - 1), tokens[1:]].tolist()
    return math.exp(-sum(losses) / len(losses))


def wrecking(lab, name, size=0.18, **tables):
    """It writes one token's row of the head, ever so loudly, from the last block."""
    lab.edit(name, "custom", edit={"layers": "3", "writers": ["mlp"], "size": size}, **tables)
    (lab.root / "ledger" / name / "recipe.py").write_text(
        "from editledger.recipes import *\n"
        "def fit(study):\n"
        "    [writer] = study.writers\n"
        "    key = study.inputs(study.background(200))[writer.path].mean(0)\n"
        "    return Fit({writer.path: write(study.weight('lm_head')[4], key)})\n"
    )
    return name


def test_an_edit_that_wrecks_ordinary_text_has_side_effects_with_no_guardrail_declared(lab, base):
    lab.freeze(wrecking(lab, "x", stage=BOTH))
    screened = lab.outcomes("x", "screen", edit_alone, text=False)
    edited = PeftModel.from_pretrained(tiny.plain(base("llama")), lab.root / "edits/x")
    rise = perplexity(edited) / perplexity(tiny.plain(base("llama"))) - 1
    assert screened.measures["screen.guardrail.text"].value == pytest.approx(rise, abs=1e-4)
    assert (screened.verdict, rise > 0.05) == ("advances", True)
    view = lab.outcomes("x", "confirm", edit_alone, text=False)
    assert (view.verdict, view.next, view.placebos) == ("side-effects", None, None)
    assert "The guardrail text fails: perplexity moved by" in lab.command("show", "x").stdout.split("Why change")[0]
    with pytest.raises(BadInput, match="x is side-effects"):
        lab.promote("x")
    assert lab.verify().ok


def test_an_entry_on_a_champion_is_also_measured_against_the_unedited_base(lab, base):
    lab.freeze(wrecking(lab, "first", stage=BOTH))
    lab.outcomes("first", "screen", edit_alone), lab.outcomes("first", "confirm", edit_alone)
    lab.promote("first")
    lab.freeze(lab.edit("x", base={"generation": 1}, edit={"size": 0.001}, stage=BOTH))
    lab.outcomes("x", "screen", edit_alone)
    view = lab.outcomes("x", "confirm", edit_alone, text=False)
    assert [own["outcome"] for own in view.runs[1].details["guardrails"]] == ["holds", "fails"]
    lab.export("x", lab.root / "both")
    stacked = PeftModel.from_pretrained(tiny.plain(base("llama")), lab.root / "both")
    drift = perplexity(stacked) / perplexity(tiny.plain(base("llama"))) - 1
    assert view.measures["confirm.guardrail.drift"].value == pytest.approx(drift, abs=1e-4)
    assert view.verdict == "side-effects"


@pytest.mark.parametrize(
    ("tasks", "lost", "outcome", "verdict"),
    [(200, 1, "holds", "confirmed"), (200, 7, "not shown", "side-effects"), (10, 7, "fails", "side-effects")],
)
def test_a_declared_guardrail_must_be_shown_to_hold(lab, tasks, lost, outcome, verdict):
    for name, count in (("screen", 12), ("pool", 100), ("capitals", tasks)):
        lab.write(f"{name}.jsonl", [{"id": f"{name}{i}"} for i in range(count)])
    [frozen] = lab.freeze(lab.edit("x", stage=BOTH, guardrail=[CAPITALS]))
    assert any("takes 68" in remark for remark in frozen.freeze["remarks"]) == (tasks == 10)
    for stage in ("screen", "confirm"):
        [cost] = lab.dry_run("x")
        for arm in ("reference", "reference2", "edit"):
            rows = [
                {"id": task, "solved": arm != "edit" or i >= lost} for i, task in enumerate(cost.guardrails["capitals"])
            ]
            file = write_lines(lab.root / "o.jsonl", rows)
            lab.import_outcomes("x", file, stage=stage, batch="b1", arm=arm, guardrail="capitals")
        view = lab.outcomes("x", stage, edit_alone)
    assert view.runs[1].details["guardrails"][1]["outcome"] == outcome
    assert (view.verdict, view.measures["confirm.guardrail.capitals"].value) == (verdict, pytest.approx(-lost / tasks))


def test_a_guardrail_with_prompts_runs_beside_the_stage_with_its_own_metric(lab):
    rows = [{"prompt": task["prompt"], "choices": [" rose", " fell"], "correct": 0} for task in questions("g", 9)]
    lab.write("capitals.jsonl", rows)
    lab.freeze(lab.edit("x", edit={"size": 0.1}, guardrail=[CAPITALS | {"metric": "margin"}]))
    lab.freeze(lab.edit("same", edit={"size": 0.1}, stage=[SCREEN | {"tasks": CAPITALS["tasks"], "metric": "margin"}]))
    [cost] = lab.dry_run("x")
    assert cost.guardrail_rows == 2 * (40 + 9)
    change, gain = lab.run("x")[0].measures["screen.guardrail.capitals"], lab.run("same")[0].measures["screen.gain"]
    assert 9 * change.value == pytest.approx(gain.value, abs=1e-3) != 0


def test_no_guardrail_may_be_what_was_fitted_or_tuned_on(lab):
    lab.write("capitals.jsonl", questions("fit", 3))
    with pytest.raises(BadInput, match=r"fitted on fit0, fit1, fit2 of the guardrail 'capitals'"):
        lab.freeze(lab.edit("x", guardrail=[CAPITALS]))
    (lab.root / "materials/prose.txt").write_text("\n\n".join(TEXT.read_text().split("\n\n")[3:5]))
    with pytest.raises(BadInput, match=r"tuned on passage-4, passage-5 of the guardrail 'text'"):
        lab.freeze(lab.edit("y", pretest={"text": "materials/prose.txt"}))
    with pytest.raises(BadInput, match="a guardrail named 'text' already"):
        lab.freeze(lab.edit("z", guardrail=[CAPITALS | {"name": "text"}]))


def test_where_the_base_cannot_be_loaded_nothing_is_lost_and_nothing_is_confirmed(lab, monkeypatch):
    lab.freeze([lab.edit("x", stage=BOTH), lab.edit("few", "contrast", stage=[SCREEN, BOTH[1] | {"placebos": 0}])])

    def too_large(_):
        raise Unfinished("It needs 62 GB.")

    with monkeypatch.context() as patch:
        patch.setattr(Experiment, "require_loadable", too_large)
        for name in ("x", "few"):
            assert lab.outcomes(name, "screen", edit_alone, text=False).verdict == "advances"
        assert lab.outcomes("few", "confirm", edit_alone, text=False).verdict == "improved"
        with pytest.raises(Unfinished, match=r"needs 62 GB.*where the base fits"):
            lab.outcomes("x", "confirm", edit_alone, text=False)
    last = lab.root / "outside/x-confirm-control3.jsonl"
    assert "--arm placebo1" in lab.import_outcomes("x", last, stage="confirm", batch="b1", arm="control3").next
    with pytest.raises(BadInput, match="few is improved"):
        lab.promote("few")
    assert lab.verify().ok
