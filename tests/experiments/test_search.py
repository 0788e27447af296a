"""A search measures what a stock model shows, keeps to its limits, resumes, and leaves the stages' tasks alone."""

import json
import tomllib
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel

import tiny
from editledger import BadInput
from editledger.experiments.edit.dose import ordinary_calls
from editledger.experiments.edit.search import run
from editledger.experiments.edit.search.trade_off import frontier, recommended
from editledger.fitting import study
from editledger.models.checkpoint import Checkpoint
from editledger.models.tokens import Tokens
from lab import WORDS
from references import ids

STAGE = {"name": "screen", "tasks": "materials/choices.jsonl", "metric": "margin"}
VARY = {"gain": {"low": -0.4, "high": 0.4}, "source_layer": {"low": 1, "high": 3}, "layers": ["1-2", "2-3"]}


def choices(prefix, flipped=False):
    return [
        {"id": f"{prefix}{i}", "prompt": f"{prefix} {word} by", "choices": ["the", "a"], "correct": int(flipped)}
        for i, word in enumerate(WORDS)
    ]


def draft(lab, name="x", edit=None, tables=None, **search):
    lab.write("choices.jsonl", choices("screen")), lab.write("dev.jsonl", choices("dev"))
    edit = {"pairs": "materials/pairs.jsonl", "size": None} | (edit or {})
    search = {key: own for key, own in ({"tasks": "materials/dev.jsonl", "vary": VARY} | search).items() if own}
    return lab.edit(name, "ablation", edit=edit, stage=[STAGE], search=search, **tables or {})


def total_margin(model):
    def log_prob(prompt, choice):
        tokens, start = [2, *ids(f"{prompt} {choice}")], len(ids(prompt))
        return float(tiny.plain_log_probs(model, tokens)[range(start, len(tokens) - 1), tokens[start + 1 :]].sum())

    return sum(log_prob(task["prompt"], "the") - log_prob(task["prompt"], "a") for task in choices("dev"))


def test_the_written_recommendation_gains_and_diverges_as_a_stock_model_shows(lab, monkeypatch):
    passes = []
    monkeypatch.setattr(study, "activations", lambda *given, real=study.activations: passes.append(1) or real(*given))
    found = lab.search(draft(lab), trials=12, write=True)
    assert len(passes) == 1 and len(found.trials) == 12
    [best] = [trial for trial in found.trials if trial["settings"] == found.recommended]
    assert best["gain"] == max(trial["gain"] for trial in found.trials if not trial["broke"])
    assert tomllib.loads((lab.root / "ledger/x/entry.toml").read_text())["edit"].items() >= found.recommended.items()

    lab.freeze("x")
    base = tiny.plain(Path(lab.model))
    edited = PeftModel.from_pretrained(tiny.plain(Path(lab.model)), lab.root / "edits/x")
    assert best["gain"] == pytest.approx(total_margin(edited) - total_margin(base), abs=1e-3)
    calls = ordinary_calls(Tokens(Checkpoint(Path(lab.model))))
    before, after = (
        torch.cat([tiny.plain_log_probs(model, call.tokens)[call.start - 1 : -1] for call in calls])
        for model in (base, edited)
    )
    assert best["dose"] == pytest.approx(float((before.exp() * (before - after)).sum(1).mean()), rel=0.01)

    lab.site(out=lab.root / "site")
    page = "".join(file.read_text() for file in (lab.root / "site").rglob("*.html"))
    assert "12 settings tried on 11 development tasks" in page and "gain in margin" in page
    assert lab.verify().ok


def test_a_killed_search_goes_on_as_if_it_had_not_been(lab, monkeypatch):
    whole = lab.search(draft(lab, "whole"), trials=11)
    real = run._try
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(run, "_try", lambda *given: real(*given) if given[-1] == 1 else 1 / 0)
        lab.search(draft(lab), trials=11)
    resumed = lab.search("x", trials=11, write=True)
    assert [trial["settings"] for trial in resumed.trials] == [trial["settings"] for trial in whole.trials]
    assert resumed.tried == 11

    monkeypatch.setattr(run, "_try", None)
    assert lab.search("x", trials=11).trials == resumed.trials
    lab.new("copy", source="x")
    assert lab.search("copy", trials=11).tried == 11


def test_nothing_is_recommended_that_breaks_a_guardrail_or_the_dose(lab):
    lab.write("opposite.jsonl", choices("dev", flipped=True))
    opposite = {"name": "opposite", "tasks": "materials/opposite.jsonl", "metric": "margin", "margin": 1e-4}
    vary = {"gain": [-0.1, 0.1, 30]}
    found = lab.search(draft(lab, tables={"guardrail": [opposite]}, vary=vary, most_dose=0.05), write=True)
    assert sorted(trial["broke"] for trial in found.trials) == [[], ["opposite"], ["text", "most_dose"]]
    assert (found.recommended, found.written) == (None, False)


def test_with_no_settings_it_varies_the_dose_and_the_source_and_spends_what_it_read(lab):
    done = lab.command("search", draft(lab, edit={"size": 0.004}, vary=None), "--trials", 3, "--json")
    trials = json.loads(done.stdout)["trials"]
    assert [set(trial["settings"]) for trial in trials] == [{"size", "source_layer"}] * 3
    assert all(0.1 <= float(trial["settings"]["size"].removesuffix("%")) <= 0.8 for trial in trials)
    assert "3 settings tried" in lab.command("search", "x", "--trials", 3).stdout

    file = lab.root / "ledger/x/entry.toml"
    file.write_text(file.read_text() + '\n[[stage]]\nname = "confirm"\ntasks = "materials/later.jsonl"\n')
    lab.write("later.jsonl", choices("dev") + choices("new"))
    lab.freeze("x")
    assert any("Only 11 of the 22" in remark for remark in lab.show("x").freeze["remarks"])


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"tasks": "materials/choices.jsonl"}, "holds tasks of the screen"),
        ({"tasks": "materials/renamed.jsonl"}, r"holds tasks of the screen \(other\)"),
        ({"tasks": None}, "no development tasks"),
        ({"vary": {"depth": [1]}}, "has no depth to search"),
        ({"vary": {"rank": {"low": 0, "high": 2}}}, "Cannot search rank 0"),
        ({"vary": {"layers": {"low": 1, "high": 2}}}, "List its values"),
        ({"vary": {"layers": ["1-9"]}}, "Layer 9 is out of range"),
        ({"vary": {"gain": {"low": 1, "high": -1}}}, "from low to high"),
    ],
)
def test_what_cannot_be_searched_is_refused(lab, search, message):
    lab.write("renamed.jsonl", [*choices("dev"), choices("screen")[3] | {"id": "other"}])
    with pytest.raises(BadInput, match=message):
        lab.search(draft(lab, **search))


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(-2, 5), st.booleans()), max_size=12))
def test_the_frontier_is_what_no_sound_trial_dominates(points):
    trials = [{"dose": dose, "gain": gain, "broke": ["text"] if broke else []} for dose, gain, broke in points]
    sound = {(dose, gain) for dose, gain, broke in points if gain > 0 and not broke}
    undominated = sorted(p for p in sound if not any(q != p and q[0] <= p[0] and q[1] >= p[1] for q in sound))
    assert [(trial["dose"], trial["gain"]) for trial in frontier(trials)] == undominated
    assert bool(recommended(trials)) == bool(sound)
