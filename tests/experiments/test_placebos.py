"""Placebos look like the edit, are as strong, come from the ledger, and rebuild exactly."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel

import tiny
from editledger import BadInput
from editledger.adapters.directions import read_directions
from editledger.adapters.lora import read_lora
from editledger.experiments.edit.dose import ordinary_inputs
from editledger.models.checkpoint import Checkpoint
from editledger.models.tokens import Tokens
from lab import CONFIRM, RECIPES, SCREEN, write_lines
from references import dense

BOTH = [SCREEN, CONFIRM | {"limit": 100}]
SHARED_DIRECTION = """
from editledger.recipes import *
def fit(study):
    stream = study.residual(study.points("comma"), [1])[1]
    return Fit({writer.path: rescale(unit(stream.mean(0))) for writer in study.writers})
"""


def edit_alone(arm, i):
    return arm == "edit"


def arm_of(lab, name, arm):
    folder = f"edits/{name}" if arm == "edit" else f"controls/{name}/{arm}"
    return read_lora(lab.root / folder, Checkpoint(Path(lab.model)))


def cosine(x, y):
    return float((x * y).sum() / np.linalg.norm(x) / np.linalg.norm(y))


def draft(lab, name, recipe):
    if recipe == "adapter":
        lab.build(lab.edit("source", edit={"size": 0.05}))
        shutil.copytree(lab.root / "edits/source", lab.root / "materials/lora")
        return lab.edit(name, "adapter", edit={"adapter": "materials/lora", "size": None}, stage=BOTH)
    return lab.edit(name, recipe, edit={"size": 0.05}, stage=BOTH)


@pytest.mark.parametrize("recipe", [*RECIPES, "adapter"])
def test_every_recipes_placebos_have_its_form_and_dose_and_rebuild_alike_everywhere(lab, tmp_path, recipe):
    lab.freeze(draft(lab, "x", recipe))
    lab.outcomes("x", "screen", edit_alone)
    assert lab.show("x").placebos is None
    view = lab.outcomes("x", "confirm", edit_alone)
    assert (view.verdict, view.measures["confirm.placebo_p"].value) == ("confirmed", 0.05)
    dose = view.measures["confirm.edit.dose"].value
    edit = arm_of(lab, "x", "edit")
    for number in range(1, 20):
        assert 1 / 1.5 <= view.measures[f"confirm.placebo{number}.dose"].value / dose <= 1.5
        placebo = arm_of(lab, "x", f"placebo{number}")
        assert {path: f.rank for path, f in placebo.items()} == {path: f.rank for path, f in edit.items()}
        scales = [np.linalg.norm(dense(placebo[path])) / np.linalg.norm(dense(edit[path])) for path in edit]
        assert scales == pytest.approx([view.placebos["scales"][f"placebo{number}"]] * len(edit), rel=1e-3)
        if recipe == "keyed-write":
            assert all(np.array_equal(placebo[path].a, edit[path].a) for path in edit)

    generic = {"OPENBLAS_CORETYPE": "Nehalem", "NPY_DISABLE_CPU_FEATURES": "X86_V4 X86_V3", "OMP_NUM_THREADS": "3"}
    generic |= {"PYTHONHASHSEED": "7", "PYTHONPROFILEIMPORTTIME": "1", "EDITLEDGER_CACHE": str(tmp_path / "cold")}
    done = lab.command("build", "x", "--out", tmp_path / "out", env=generic)
    assert done.returncode == 0 and " torch\n" not in done.stderr
    weights = "controls/x/placebo19/adapter_model.safetensors"
    assert (tmp_path / "out" / weights).read_bytes() == (lab.root / weights).read_bytes()


def test_a_dose_is_the_kl_that_stock_peft_gives(lab, base):
    lab.freeze(draft(lab, "x", "adapter"))
    lab.export("x", lab.root / "out", arm="placebo4")
    inputs = ordinary_inputs(Tokens(Checkpoint(base("llama"))))
    before = torch.cat([tiny.plain_log_probs(tiny.plain(base("llama")), tokens)[1:] for tokens in inputs])
    for arm, folder in (("placebo4", "out"), ("edit", "edits/x")):
        model = PeftModel.from_pretrained(tiny.plain(base("llama")), lab.root / folder)
        after = torch.cat([tiny.plain_log_probs(model, tokens)[1:] for tokens in inputs])
        kl = float((before.exp() * (before - after)).sum(1).mean())
        assert lab.show("x").placebos["doses"][arm] == pytest.approx(kl, rel=0.02)


def test_placebos_keep_clear_of_the_guard_and_share_a_direction_where_the_edit_does(lab):
    lab.edit("shared", "custom", stage=BOTH)
    (lab.root / "ledger/shared/recipe.py").write_text(SHARED_DIRECTION)
    for name in lab.edit("guarded", stage=BOTH), "shared":
        lab.freeze(name)
        lab.export(name, lab.root / name, arm="placebo1")
    guards = read_directions(lab.root / "ledger/guarded/directions.safetensors")
    for path, factors in arm_of(lab, "guarded", "placebo1").items():
        assert np.abs(guards[path].guard @ factors.b / np.linalg.norm(factors.b, axis=0)).max() < 0.01
    first, second = ([f.b[:, 0] for f in arm_of(lab, "shared", arm).values()] for arm in ("placebo1", "placebo2"))
    assert min(cosine(first[0], other) for other in first) > 0.999
    assert abs(cosine(first[0], second[0])) < 0.9


def test_placebos_lie_where_the_real_writes_do(lab, base):
    """The tiny model's writes have no favourite directions, so the test gives one matrix a narrow range."""
    model = tiny.plain(base("llama"))
    model.model.layers[3].mlp.down_proj.weight[8:] *= 0.01
    model.save_pretrained(lab.root / "narrow"), tiny.tokenizer().save_pretrained(lab.root / "narrow")
    lab.model = str(lab.root / "narrow")
    lab.freeze(lab.edit("x", "keyed-write", edit={"layers": "3", "writers": ["mlp"]}, stage=BOTH))
    lab.export("x", lab.root / "out", arm="placebo1")
    [placebo], [control] = (arm_of(lab, "x", arm).values() for arm in ("placebo1", "1"))
    assert np.linalg.norm(placebo.b[:8]) / np.linalg.norm(placebo.b) > 0.99
    assert np.linalg.norm(control.b[:8]) / np.linalg.norm(control.b) < 0.7


def test_a_near_duplicate_meets_the_first_ones_placebos_and_finds_its_tasks_spent(lab):
    lab.freeze([lab.edit("first", stage=BOTH), lab.edit("again", edit={"size": 0.03, "control_seed": 5}, stage=BOTH)])
    lab.freeze(lab.edit("other", "contrast", stage=BOTH))
    for name in ("first", "again", "other"):
        lab.outcomes(name, "screen", edit_alone)
    taken = lab.dry_run("first")[0].tasks
    lab.outcomes("first", "confirm", edit_alone)
    assert lab.dry_run("other")[0].tasks == taken
    assert set(lab.dry_run("again")[0].tasks).isdisjoint(taken)
    assert lab.outcomes("again", "confirm", edit_alone).placebos["family"] == "first"
    assert lab.outcomes("other", "confirm", edit_alone).placebos["seed"] != lab.show("first").placebos["seed"]
    ours, theirs = (arm_of(lab, name, "placebo3") for name in ("first", "again"))
    assert min(cosine(dense(ours[path]), dense(theirs[path])) for path in ours) > 0.999
    assert lab.verify().warnings == []


@pytest.mark.parametrize(
    ("placebo", "verdict", "tasks"),
    [
        (lambda i: i % 4 == 0, "confirmed", 20),  # it leaves once it is two standard errors behind
        (lambda i: i % 2 == 0 and i > 0, "confirmed", 100),  # never decisive, but behind at the end
        (lambda i: i % 2 == 0, "not-specific", 100),  # a tie is no lead
        (lambda i: True, "not-specific", 20),
    ],
)
def test_the_race_runs_as_long_as_it_must(lab, placebo, verdict, tasks):
    lab.freeze(lab.edit("x", stage=BOTH))
    lab.outcomes("x", "screen", edit_alone)
    view = lab.outcomes(
        "x", "confirm", lambda arm, i: placebo(i) if arm == "placebo9" else arm == "edit" and i % 2 == 0
    )
    [lane] = [lane for lane in view.runs[1].details["race"] if lane["arm"] == "placebo9"]
    assert view.verdict == verdict
    assert lane["tasks"] == tasks or (tasks == 20 and lane["tasks"] <= 20)
    assert view.measures["confirm.placebo_p"].value == (0.05 if verdict == "confirmed" else 0.1)


def test_fewer_placebos_earn_no_more_than_improved_and_none_is_imported_before_it_exists(lab):
    lab.freeze(lab.edit("x", stage=[SCREEN, BOTH[1] | {"placebos": 4}]))
    lab.outcomes("x", "screen", edit_alone)
    [cost] = lab.dry_run("x")
    assert (cost.arms, cost.placebos, cost.most_placebo_rows) == (6, 4, 400)
    assert lab.power("x")[1].passes_placebo == 0.2
    file = write_lines(lab.root / "o.jsonl", [{"id": task, "solved": 0} for task in cost.tasks])
    with pytest.raises(BadInput, match="do not exist yet"):
        lab.import_outcomes("x", file, stage="confirm", batch="b1", arm="placebo1")
    view = lab.outcomes("x", "confirm", edit_alone)
    assert (view.verdict, view.measures["confirm.placebo_p"].value, view.next) == ("improved", 0.2, None)
