"""Other people's LoRAs, against the update that PEFT itself applies."""

import json

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from test_build import TOKENS, dense, save_lora

import tiny
from editledger import BadInput, CheckFailed
from editledger.adapters.lora import plain_config, read_lora
from editledger.engine.score import log_probs
from editledger.engine.start import start_engine
from editledger.engine.updates import Updates
from editledger.models.checkpoint import Checkpoint
from lab import SHARED, Lab

WEIGHTS = "adapter_model.safetensors"


def rewrite(folder, change):
    save_file({k: v.clone() for k, v in change(load_file(folder / WEIGHTS)).items()}, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"r": 4, "lora_alpha": 6, "use_rslora": True, "target_modules": ["q_proj", "down_proj"]}),
        (
            "llama",
            {
                "r": 2,
                "target_modules": "all-linear",
                "rank_pattern": {"v_proj": 5},
                "alpha_pattern": {"1.mlp.up_proj": 3},
            },
        ),
        ("llama", {"r": 2, "target_modules": ["o_proj"], "layers_to_transform": [0, 2]}),
        ("llama", {"r": 2, "target_modules": ["k_proj", "lm_head"]}),
        ("gpt2", {"r": 3, "target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("gemma4", {"r": 2, "target_modules": r".*language_model.*\.(q_proj|v_proj|k_proj|o_proj|down_proj)"}),
        ("gemma4_text", {"r": 2, "target_modules": ["k_proj", "per_layer_projection"]}),
    ],
)
def test_the_imported_update_is_pefts_and_its_controls_keep_the_spectrum(base, tmp_path, family, options):
    lab, checkpoint = Lab(tmp_path, base(family)), Checkpoint(base(family))
    original = save_lora(base(family), lab.root / "materials/lora", **options)
    lab.freeze(lab.edit("x", "adapter", edit={"adapter": "materials/lora", "size": None}))
    expected = tiny.plain_log_probs(original.eval(), TOKENS)
    rebuilt = PeftModel.from_pretrained(tiny.plain(base(family)), lab.root / "edits/x")
    torch.testing.assert_close(tiny.plain_log_probs(rebuilt, TOKENS), expected, atol=1e-4, rtol=0)

    assert {values.dtype for values in load_file(lab.root / "edits/x" / WEIGHTS).values()} == {torch.float32}
    edit, control = (read_lora(lab.root / folder, checkpoint) for folder in ("edits/x", "controls/x/7"))
    engine = start_engine(checkpoint, "float32", "cpu")
    [ours] = engine.within_memory(lambda: log_probs(engine, Updates(engine, [{}, edit]), [(TOKENS, 1)]))
    np.testing.assert_allclose(ours[1], expected[range(9), TOKENS[1:]], atol=1e-4)
    for path, factors in edit.items():
        assert (dense(control[path]) != dense(factors)).any()
        np.testing.assert_allclose(
            np.linalg.svdvals(dense(control[path])), np.linalg.svdvals(dense(factors)), atol=1e-9
        )


@pytest.mark.parametrize("style", ["language_model.model.layers", "model.layers"])
def test_each_prefix_style_gives_the_same_update(base, tmp_path, style):
    checkpoint = Checkpoint(base("gemma3"))
    save_lora(base("gemma3"), tmp_path, r=2, target_modules=r".*language_model.*\.o_proj")
    before = read_lora(tmp_path, checkpoint)
    rewrite(tmp_path, lambda tensors: {k.replace("model.language_model.layers", style): v for k, v in tensors.items()})
    after = read_lora(tmp_path, checkpoint)
    assert len(after) == 4
    assert all((dense(after[path]) == dense(factors)).all() for path, factors in before.items())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: {k: v for k, v in t.items() if ".1.self_attn.o_proj.lora_B" not in k},
            "only lora_A for model.layers.1",
        ),
        (lambda t: {k: v for k, v in t.items() if ".1." not in k}, "targets model.layers.1.self_attn.o_proj, but"),
        (
            lambda t: t | {"base_model.model.model.norm.weight": torch.ones(64)},
            "holds base_model.model.model.norm.weight",
        ),
        (lambda t: {k.replace(".3.", ".9."): v for k, v in t.items()}, "no linear matrix model.layers.9"),
        (lambda t: {k: v[:, :1] for k, v in t.items()}, "one pair of rank 2 for a 64 x 64 matrix"),
    ],
)
def test_a_missing_or_spare_tensor_is_an_error(base, tmp_path, change, message):
    save_lora(base("llama"), tmp_path, r=2, target_modules=["o_proj"])
    rewrite(tmp_path, change)
    with pytest.raises(BadInput, match=message):
        read_lora(tmp_path, Checkpoint(base("llama")))


def test_a_tower_is_passed_over_only_while_its_update_is_zero(base, tmp_path):
    checkpoint = Checkpoint(base("gemma3"))
    save_lora(base("gemma3"), tmp_path, r=2, target_modules=["q_proj"])
    with pytest.raises(BadInput, match="outside the text decoder"):
        read_lora(tmp_path, checkpoint)
    rewrite(tmp_path, lambda t: {k: v * ("vision" not in k or "lora_A" in k) for k, v in t.items()})
    assert len(read_lora(tmp_path, checkpoint)) == 4


def test_an_imported_adapter_is_pinned_by_its_hash(lab, base):
    save_lora(base("llama"), folder := lab.root / "materials/lora", r=2, target_modules=["o_proj"])
    lab.freeze(lab.edit("x", "adapter", edit={"adapter": "materials/lora"}))
    rewrite(folder, lambda tensors: {k: 2 * v for k, v in tensors.items()})
    with pytest.raises(CheckFailed, match=f"materials/lora/{WEIGHTS} has changed"):
        lab.build("x")
    assert f"x cannot be rebuilt: materials/lora/{WEIGHTS} has changed" in lab.verify().warnings[0]


@pytest.mark.parametrize("setting", [{"use_dora": True}, {"init_lora_weights": "pissa_niter_4"}, {"bias": "all"}])
def test_what_is_not_plain_is_refused(tmp_path, setting):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | setting))
    with pytest.raises(BadInput, match="not a plain low-rank update"):
        plain_config(tmp_path)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the public files")
def test_public_adapter_configs():
    assert plain_config(SHARED / "peft/rslora")["use_rslora"]
    assert plain_config(SHARED / "peft/gemma4_31b_regex")["r"] == 16
    for name, reason in {
        "dora": "DoRA",
        "osf_rank_pattern": "OSF",
        "medgemma_modules_to_save": "modules_to_save",
    }.items():
        with pytest.raises(BadInput, match=f"not a plain low-rank update.*{reason}"):
            plain_config(SHARED / "peft" / name)


def test_an_mlx_adapter_is_named_as_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"fine_tune_type": "lora", "lora_parameters": {}}))
    with pytest.raises(BadInput, match=r"in MLX's format.*Convert it"):
        plain_config(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["lm_head.weight", "lm_head.base_layer.weight", "model.embed_tokens.weight"])
def test_a_saved_copy_of_the_bases_own_tensor_is_accepted_and_a_changed_one_is_not(base, tmp_path, name, dtype):
    checkpoint = Checkpoint(base("llama"))
    save_lora(base("llama"), tmp_path, r=2, target_modules=["o_proj"])
    before = read_lora(tmp_path, checkpoint)
    own = load_file(base("llama") / "model.safetensors")[name.replace(".base_layer", "")].to(dtype)
    rewrite(tmp_path, lambda tensors: tensors | {f"base_model.model.{name}": own})
    after = read_lora(tmp_path, checkpoint)
    assert after.keys() == before.keys() and all((dense(after[path]) == dense(before[path])).all() for path in after)
    own[7, 3] += 0.01
    rewrite(tmp_path, lambda tensors: tensors | {f"base_model.model.{name}": own})
    with pytest.raises(BadInput, match="unchanged copy"):
        read_lora(tmp_path, checkpoint)
