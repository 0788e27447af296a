"""An ablation equals a plain hook that projects the direction out of each write."""

from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel

import tiny
from editledger import BadInput
from editledger.adapters.lora import read_lora
from editledger.models.checkpoint import Checkpoint
from editledger.models.positions import split_of
from lab import CONFIRM, SCREEN, Lab, questions
from references import chat, ids

TOKENS = ids("The rain fell on the garden, and the river rose by morning.")
SETS = {"positive": "materials/yes.jsonl", "negative": "materials/no.jsonl"}
YES, NO = questions("yes", 14), questions("n", 9)
WRITERS = ("self_attn.o_proj", "mlp.down_proj", "attn.c_proj", "mlp.c_proj")
NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")


def draft(lab, **keys):
    lab.write("yes.jsonl", YES), lab.write("no.jsonl", NO)
    edit = SETS | {"size": None, "source_layer": 2} | keys
    return lab.edit("x", "ablation", edit=edit, stage=[SCREEN, CONFIRM | {"limit": 100}])


def mean_state(model, prompts, layer=2):
    return torch.stack(
        [model(torch.tensor([own]), output_hidden_states=True).hidden_states[layer + 1][0, -1] for own in prompts]
    ).mean(0)


def means(model):
    return [mean_state(model, [chat(t["prompt"]) for t in own if split_of(t["id"]) == "fit"]) for own in (YES, NO)]


def unit(vector):
    return vector / vector.norm()


def modules(model, ends):
    return [(name, module) for name, module in model.named_modules() if name.endswith(ends)]


def project_out(module, direction, share=1.0):
    bias = 0 if module.bias is None else module.bias
    module.register_forward_hook(lambda _, __, y: y - share * ((y - bias) @ direction)[..., None] * direction)


def edited(lab, folder="edits/x"):
    return PeftModel.from_pretrained(tiny.plain(Path(lab.model)), lab.root / folder)


def assert_same(lab, hooked):
    expected = tiny.plain_log_probs(hooked, TOKENS)
    assert (expected - tiny.plain_log_probs(tiny.plain(Path(lab.model)), TOKENS)).abs().max() > 0.01
    assert (tiny.plain_log_probs(edited(lab), TOKENS) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
def test_it_equals_a_hook_that_projects_the_direction_out_of_each_write(base, tmp_path, family):
    lab = Lab(tmp_path, base(family))
    lab.build(draft(lab))
    model = tiny.plain(base(family))
    positive, negative = means(model)
    for _, writer in modules(model, WRITERS):
        project_out(writer, unit(positive - negative))
    assert_same(lab, model)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gemma4_text"])
def test_nothing_of_the_direction_is_left_after_a_norm_that_follows_the_writer(base, tmp_path, family):
    lab = Lab(tmp_path, base(family))
    lab.build(draft(lab))
    hooked = tiny.plain(base(family))
    positive, negative = means(hooked)
    direction = unit(positive - negative)

    def largest_share(model):
        shares = []
        for _, norm in modules(model, NORMS):
            norm.register_forward_hook(lambda _, __, y: shares.append((y @ direction / y.norm(dim=-1)).abs().max()))
        tiny.plain_log_probs(model, TOKENS)
        assert len(shares) == 8
        return max(shares)

    assert largest_share(edited(lab)) < 1e-5 < 0.1 < largest_share(tiny.plain(base(family)))
    for block in hooked.model.layers:
        for writer, norm in zip((block.self_attn.o_proj, block.mlp.down_proj), NORMS, strict=True):
            gain = getattr(block, norm).weight + (0 if family == "gemma4_text" else 1)
            project_out(writer, unit(gain * direction))
    assert_same(lab, hooked)


def test_the_direction_is_carried_through_both_norms_of_a_mixture_of_experts(base, tmp_path):
    mixture = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    lab = Lab(tmp_path, base("gemma4_text", **mixture))
    lab.build(draft(lab, writers=["mlp", "experts"]))
    model, writes = tiny.plain(Path(lab.model)), []
    positive, negative = means(model)
    for path, factors in read_lora(lab.root / "edits/x", Checkpoint(Path(lab.model))).items():
        change = torch.from_numpy(factors.b @ factors.a)
        if "experts" in path:
            model.get_parameter(path).add_(torch.stack(change.chunk(4, 1)))
        else:
            model.get_submodule(path).weight.add_(change)
    for _, norm in modules(model, NORMS[1]):
        norm.register_forward_hook(lambda _, __, y: writes.append(y[0] / y[0].norm(dim=-1, keepdim=True)))
    tiny.plain_log_probs(model, TOKENS)
    assert (torch.cat(writes) @ unit(positive - negative)).abs().max() < 1e-5


def test_the_envelope_and_the_spared_mean_shape_it(lab):
    lab.build(draft(lab, spare_negative=True, layers="1-3", envelope=[[1, 0.5], [3, 1.0]], gain=-0.8))
    model = tiny.plain(Path(lab.model))
    positive, negative = means(model)
    direction = unit(positive - (positive @ unit(negative)) * unit(negative))
    for name, writer in modules(model, WRITERS):
        project_out(writer, direction, 0.8 * [0, 0.5, 0.75, 1][int(name.split(".")[2])])
    assert_same(lab, model)


def test_an_assay_gives_the_pairs_and_the_source_layer(lab):
    lab.freeze(lab.assay("earlier"))
    [view] = lab.run("earlier")
    fit = lab.fit(draft(lab, positive=None, negative=None, source_layer=None, assay="earlier", rank=2))
    assert [f"block.{fit.diagnostics['source_layer']:.0f}"] == view.selected
    assert fit.diagnostics["fit_prompts"] == 12


def test_each_placebo_removes_one_direction_from_the_whole_stream_and_rebuilds_without_torch(base, tmp_path):
    lab = Lab(tmp_path, base("gemma2"))
    lab.freeze(draft(lab, spare_negative=True))
    lab.export("x", lab.root / "out", arm="placebo1")
    model = tiny.plain(base("gemma2"))
    _, spared = means(model)
    firsts = []
    for arm in "placebo1", "placebo2":
        in_stream = []
        for path, factors in read_lora(lab.root / "controls/x" / arm, Checkpoint(base("gemma2"))).items():
            norm = getattr(model.model.layers[int(path.split(".")[2])], NORMS["mlp" in path])
            in_stream.append(unit(torch.from_numpy(factors.b[:, 0]) / (1 + norm.weight)))
        assert len(in_stream) == 8 and min(own @ in_stream[0] for own in in_stream) > 0.999
        assert abs(in_stream[0] @ unit(spared)) < 0.01
        firsts.append(in_stream[0])
    assert abs(firsts[0] @ firsts[1]) < 0.9
    doses = lab.show("x").placebos["doses"]
    assert np.allclose(np.log([doses[f"placebo{k}"] / doses["edit"] for k in range(1, 20)]), 0, atol=np.log(1.5))
    generic = {"OPENBLAS_CORETYPE": "Nehalem", "PYTHONPROFILEIMPORTTIME": "1"}
    done = lab.command("build", "x", "--out", tmp_path / "again", env=generic)
    assert done.returncode == 0 and " torch\n" not in done.stderr


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"negative": None}, "both `positive` and `negative`"),
        ({"negative": None, "positive": None}, "Give `pairs`"),
        ({"pairs": "materials/pairs.jsonl"}, "only one of"),
        ({"negative": SETS["positive"]}, "make no difference at layer 2"),
        ({"source_layer": 4}, "Layer 4 is out of range"),
    ],
)
def test_prompts_that_give_no_direction_are_refused(lab, keys, message):
    with pytest.raises(BadInput, match=message):
        lab.fit(draft(lab, **keys))
