"""Unlike families against stock transformers and PEFT, and what is found from their structure."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import agreement
import every_family
import tiny
from editledger.adapters.lora import lora_files, read_lora, write_folder
from editledger.engine.score import activations
from editledger.engine.start import start_engine
from editledger.engine.updates import Updates
from editledger.errors import BadInput
from editledger.models.checkpoint import Checkpoint
from editledger.models.families import FAMILIES, Family
from editledger.models.nf4 import converted
from editledger.models.skeleton import require_runnable
from references import dense

TREES = ["gpt_neox", "gptj", "opt", "falcon", "phi", "starcoder2", "olmo2", "mixtral", "qwen2_moe", "gemma4_unified"]
PLAIN = ["bloom", "gpt_oss", "deepseek_v3", "qwen3_5", "qwen3_next", "lfm2", "falcon_h1", "longcat_flash"]


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory):
    return cache(lambda family: Checkpoint(every_family.save(tmp_path_factory.mktemp(family), family)))


@pytest.mark.parametrize("family", TREES + PLAIN)
def test_choices_replies_and_patches_are_those_of_stock_transformers_and_peft(shrunk, tmp_path, family):
    require_runnable(shrunk(family))
    engine = start_engine(shrunk(family), "float32", "cpu")
    assert bool(engine.plain) == (family in PLAIN)
    assert not engine.plain or engine.keeps_cache
    assert max(*agreement.stage_gaps(engine, tmp_path), agreement.assay_gap(engine, "mlp")) < 1e-4


@pytest.mark.parametrize("family", ["olmo2", "glm4", "afmoe", "gpt_neox", "opt", "qwen2_moe", "gpt_oss", "lfm2"])
def test_a_site_is_what_joins_the_residual_stream(shrunk, family):
    assert max(agreement.unexplained_share(shrunk(family), layer) for layer in (2, 3)) < 1e-5


def test_a_new_architecture_is_one_row_of_the_table(base, tmp_path, monkeypatch):
    """CTRL's MLP is a numbered sequence, whose last matrix has no name to know it by."""
    folder = every_family.save(tmp_path / "base", "ctrl")
    with pytest.raises(BadInput, match="no dense or shared MLP in layers 0-3"):
        Checkpoint(folder).writers(range(4), ["mlp"])
    monkeypatch.setitem(FAMILIES, "ctrl", Family(mlp="ffn.2"))
    checkpoint = Checkpoint(folder)
    assert checkpoint.architecture.writer(1, "mlp") == "transformer.h.1.ffn.2"
    edit = agreement.random_edit(checkpoint, ["mlp"])
    assert max(agreement.stage_gaps(start_engine(checkpoint, "float32", "cpu"), tmp_path / "edit", edit)) < 1e-4


def test_a_mixture_edits_attention_and_shared_mlps_and_says_what_it_leaves_out(shrunk):
    writers, left_out = shrunk("deepseek_v3").writers(range(2), ["attn", "mlp"])
    assert [writer.path.removeprefix("model.layers.") for writer in writers] == [
        "0.self_attn.o_proj",
        "0.mlp.down_proj",
        "1.self_attn.o_proj",
        "1.mlp.shared_experts.down_proj",
    ]
    assert left_out == ['The experts of layer 1 are left out. Add "experts" to `writers` to edit them.']
    with pytest.raises(BadInput, match=r'no dense or shared MLP in layers 0-1, 3\. .* Add "experts"'):
        shrunk("mixtral").writers([0, 1, 3], ["mlp"])
    assert "Mamba mixers of layers 0-3" in shrunk("falcon_h1").writers(range(4), ["attn"])[1][0]


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "granitemoe"])
def test_experts_are_one_matrix_whose_input_gives_the_mixtures_output(shrunk, tmp_path, family):
    checkpoint = shrunk(family)
    engine, path = start_engine(checkpoint, "float32", "cpu"), checkpoint.architecture.writer(1, "experts")
    texts, both = agreement.branching_texts()[:1], ["input", "output"]
    seen = engine.within_memory(lambda: activations(engine, Updates(engine, [{}]), texts, [range(9)], {path: 1}, both))
    weight = torch.from_numpy(checkpoint.matrix(path).whole())
    # gpt-oss has biases too, which the tiny model's two-dimensional initialiser makes large.
    rest = seen["output"][path] - seen["input"][path] @ weight.T
    assert torch.linalg.matrix_rank(rest, atol=1e-5) <= (4 if family == "gpt_oss" else 0)
    assert seen["output"][path].abs().max() > 1e-4

    basis = np.eye(64)[:3]
    np.testing.assert_allclose(checkpoint.matrix(path).project(basis), weight[:3], atol=1e-6)
    stock = tiny.plain(checkpoint.folder).get_submodule(checkpoint.architecture.blocks)
    linear = [w for name, w in stock.named_parameters() if name.endswith(("proj", "proj.weight"))]
    assert checkpoint.network_norm == pytest.approx(float(torch.cat([w.flatten() for w in linear]).norm()), rel=1e-4)

    edit = agreement.random_edit(checkpoint)
    write_folder(tmp_path, lora_files(edit, "tiny", checkpoint))
    assert all((dense(factors) == dense(edit[own])).all() for own, factors in read_lora(tmp_path, checkpoint).items())


def test_a_mixture_runs_in_nf4_with_its_routers_and_experts_as_they_were(shrunk, tmp_path):
    engine = start_engine(converted(shrunk("qwen2_moe")), "float32", "cpu")
    assert max(agreement.stage_gaps(engine, tmp_path)) < 1e-4


def test_a_multimodal_export_has_the_paths_of_the_multimodal_class(shrunk):
    assert type(tiny.plain(shrunk("qwen3_5").folder)).__name__ == "Qwen3_5ForConditionalGeneration"
    assert shrunk("qwen3_5").architecture.writer(0, "attn") == "model.language_model.layers.0.linear_attn.out_proj"


@pytest.mark.parametrize(
    ("family", "reason"),
    [("gemma3n_text", "several residual streams"), ("mamba2", "adapter can reach"), ("bert", "no stack of decoder")],
)
def test_what_cannot_run_is_refused_by_name_before_any_weight_is_loaded(shrunk, family, reason):
    with pytest.raises(BadInput, match=f"'{family}' are not supported: .*{reason}.*Choose a"):
        require_runnable(shrunk(family))


def test_a_model_that_is_not_causal_is_refused(tmp_path):
    folder = tiny.save(tmp_path, "gemma3_text", use_bidirectional_attention=True, sliding_window=32)
    with pytest.raises(BadInput, match="see those that follow"):
        start_engine(Checkpoint(folder), "float32", "cpu")


def test_blocks_for_multi_token_prediction_are_no_part_of_the_base(tmp_path):
    folder = every_family.save(tmp_path, "deepseek_v3", num_nextn_predict_layers=1)
    tensors = load_file(folder / "model.safetensors")
    drafting = {
        name.replace(".3.", ".4.", 1): values.clone() for name, values in tensors.items() if "layers.3." in name
    }
    save_file(tensors | drafting, folder / "model.safetensors")
    assert json.loads((folder / "config.json").read_text())["num_hidden_layers"] == Checkpoint(folder).layers == 4
    require_runnable(Checkpoint(folder))
