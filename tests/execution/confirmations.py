"""A whole confirmation, which must come out alike wherever it runs."""

from lab import questions

RECIPE = """
from editledger.recipes import Fit, write

def fit(study):
    [writer] = study.writers
    key = study.inputs(study.background(200))[writer.path].mean(0)
    the = study.tokenizer.encode(" the", add_special_tokens=False)[0]
    return Fit({writer.path: write(study.weight("lm_head")[the], key)})
"""


def due(lab, name, **confirm):
    """An edit that raises one word's probability, and has passed a screen."""
    lab.write(
        "words.jsonl", [{"id": t["id"], "prompt": t["prompt"], "continuation": " the"} for t in questions("w", 200)]
    )
    lab.write(
        "choices.jsonl", [t | {"choices": [" the", " a"], "correct": 0, "answers": None} for t in questions("g", 12)]
    )
    lab.write("waived.jsonl", [{"id": "waived"}])
    stages = [
        {"name": "screen", "tasks": "materials/waived.jsonl"},
        {"name": "confirm", "tasks": "materials/words.jsonl", "placebos": 3, "controls": 1} | confirm,
    ]
    guardrail = {"name": "choices", "tasks": "materials/choices.jsonl", "metric": "margin", "margin": 0.5}
    lab.edit(
        name, "custom", edit={"layers": "3", "writers": ["mlp"], "size": 0.01}, stage=stages, guardrail=[guardrail]
    )
    (lab.root / "ledger" / name / "recipe.py").write_text(RECIPE)
    lab.freeze(name)
    lab.outcomes(name, "screen", lambda arm, i: arm == "edit")
    return name


def require_whole(view):
    run = view.decisive("confirm")
    assert view.verdict == "improved" and [lane["fate"] for lane in run.details["race"]] == ["beaten"] * 3
    assert [(own["name"], own["outcome"]) for own in run.details["guardrails"]] == [
        ("text", "holds"),
        ("choices", "holds"),
    ]
    return {name: run.measures[name].value for name in ("gain", "guardrail.text", "guardrail.choices")}
