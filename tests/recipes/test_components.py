"""Scaling heads and neurons equals a plain hook, and their placebos are other heads and neurons."""

from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel

import tiny
from editledger import BadInput
from editledger.adapters.lora import read_lora
from editledger.experiments.experiment import Experiment
from editledger.fitting.sources import Finding
from editledger.formats.pairs import Pair
from editledger.models.checkpoint import Checkpoint
from lab import CONFIRM, SCREEN, Lab
from references import dense, ids

TOKENS = ids("The rain fell on the garden, and the river rose by morning.")


def draft(lab, **keys):
    return lab.edit("x", "components", edit={"size": None} | keys, stage=[SCREEN, CONFIRM | {"limit": 100}])


def writer(model, layer, kind):
    ends = {"attn": ("self_attn.o_proj", "attn.c_proj"), "mlp": ("mlp.down_proj", "mlp.c_proj")}[kind]
    return next(own for name, own in model.named_modules() if name.endswith(tuple(f".{layer}.{end}" for end in ends)))


def scale_input(module, parts, numbers, factor):
    def hook(_, args):
        x = args[0].unflatten(-1, (parts or args[0].shape[-1], -1)).clone()
        x[..., numbers, :] *= factor
        return x.flatten(-2)

    module.register_forward_pre_hook(hook)


def gap_to(hooked, lab):
    edited = PeftModel.from_pretrained(tiny.plain(Path(lab.model)), lab.root / "edits/x")
    expected = tiny.plain_log_probs(hooked, TOKENS)
    assert (expected - tiny.plain_log_probs(tiny.plain(Path(lab.model)), TOKENS)).abs().max() > 0.01
    return float((tiny.plain_log_probs(edited, TOKENS) - expected).abs().max())


def with_finding(monkeypatch, sites):
    finding = Finding([Pair("p", "rain, bread", "rain bread")], [1], sites)
    monkeypatch.setattr(Experiment, "finding", lambda *_, **__: finding)


def columns_of(lab, folder):
    adapter = read_lora(lab.root / folder, Checkpoint(Path(lab.model)))
    return {(path, int(at)) for path, f in adapter.items() for at in np.flatnonzero(np.abs(dense(f)).sum(0))}


@pytest.mark.parametrize(("family", "gain"), [("gpt2", None), ("llama", 0.5), ("gemma4_text", -1)])
def test_it_equals_a_hook_that_scales_the_heads_and_neurons(base, tmp_path, family, gain):
    lab = Lab(tmp_path, base(family))
    lab.build(draft(lab, heads=["1.3", "1.0", "2.1"], neurons=["2.100", "2.7"], gain=gain))
    model, factor = tiny.plain(base(family)), 1 + (gain or -1)
    scale_input(writer(model, 1, "attn"), 4, [0, 3], factor)
    scale_input(writer(model, 2, "attn"), 4, [1], factor)
    scale_input(writer(model, 2, "mlp"), None, [7, 100], factor)
    assert gap_to(model, lab) < 1e-4


def test_an_assays_sites_are_removed(lab, monkeypatch):
    with_finding(monkeypatch, ["head.1.2", "mlp.3", "attn.2", "head.2.0"])
    lab.build(draft(lab, assay="earlier"))
    model = tiny.plain(Path(lab.model))
    scale_input(writer(model, 1, "attn"), 4, [2], 0)
    for layer, kind in (3, "mlp"), (2, "attn"):
        writer(model, layer, kind).register_forward_hook(lambda _, __, out: torch.zeros_like(out))
    assert gap_to(model, lab) < 1e-4


def test_placebos_are_different_sets_of_other_components_at_the_dose_and_rebuild_without_torch(lab, tmp_path):
    lab.freeze(draft(lab, heads=["1.3", "2.0"], neurons=["2.7"]))
    lab.export("x", lab.root / "out", arm="placebo1")
    edit = columns_of(lab, "edits/x")
    drawn = [columns_of(lab, f"controls/x/placebo{number}") for number in range(1, 20)]
    assert len(set(map(frozenset, drawn))) == 19
    assert all(len(own) == 2 * 16 + 1 and not own & edit for own in drawn)
    assert {path for own in drawn for path, _ in own} == {path for path, _ in edit}
    doses = lab.show("x").placebos["doses"]
    assert all(1 / 1.5 <= doses[f"placebo{number}"] / doses["edit"] <= 1.5 for number in range(1, 20))

    done = lab.command("build", "x", "--out", tmp_path / "again", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0 and " torch\n" not in done.stderr
    weights = "controls/x/placebo19/adapter_model.safetensors"
    assert (tmp_path / "again" / weights).read_bytes() == (lab.root / weights).read_bytes()


def test_no_head_is_a_placebo_twice_even_in_a_model_with_too_few(lab):
    lab.freeze(draft(lab, heads=["1.3"]))
    lab.export("x", lab.root / "out", arm="placebo1")
    edit = columns_of(lab, "edits/x")
    drawn = [frozenset(columns_of(lab, f"controls/x/placebo{number}")) for number in range(1, 20)]
    assert len(set(drawn[:15]) - {frozenset(edit)}) == 15
    assert all(own == edit for own in drawn[15:])


@pytest.mark.parametrize(
    ("family", "keys", "sites", "message"),
    [
        ("llama", {"heads": ["1.4"]}, [], "no head 1.4: layer 1 has heads 0-3"),
        ("llama", {"neurons": ["9.0"]}, [], "Layer 9 is out of range"),
        ("llama", {"heads": [1.1]}, [], "in quotes"),
        ("llama", {}, [], "Give `heads` or `neurons`"),
        ("llama", {"assay": "a"}, ["block.2"], "no component"),
        ("gemma2", {"assay": "a"}, ["mlp.2"], "cannot be scaled as a whole"),
    ],
)
def test_what_is_no_component_is_refused(base, tmp_path, monkeypatch, family, keys, sites, message):
    with_finding(monkeypatch, sites)
    lab = Lab(tmp_path, base(family))
    with pytest.raises(BadInput, match=message):
        lab.build(draft(lab, **keys))
