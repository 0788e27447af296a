import sys

import gguf
import httpx
import numpy as np
import pytest
import torch

import llama_cpp
import tiny
from editledger import BadInput
from editledger.adapters.factors import Factors
from editledger.adapters.gguf import gguf_bytes
from editledger.models.checkpoint import Checkpoint

TOKENS = [2, 50, 300, 71, 290, 333, 80, 90, 310]
# llama.cpp takes Gemma's attention scale from the head's size, and gives Qwen no window.
CHANGES = {
    "qwen3": {"sliding_window": 1024},
    **{family: {"query_pre_attn_scalar": 16} for family in ("gemma2", "gemma3_text", "gemma3")},
}


def random_adapter(checkpoint, paths):
    chance, adapter = np.random.default_rng(0), {}
    for path in paths:
        out, width = checkpoint.matrix(path).shape
        adapter[path] = Factors(*(chance.normal(0, 0.1, shape).astype(np.float32) for shape in ((3, width), (out, 3))))
    return adapter


@llama_cpp.needed
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "mistral", "qwen2"])
def test_llama_cpp_applies_an_update_of_every_matrix_as_merged_weights_do(family, base, tmp_path):
    checkpoint = Checkpoint(folder := base(family, **CHANGES.get(family, {})))
    head = ["lm_head"] if "lm_head.weight" in checkpoint.tensors else []
    adapter = random_adapter(checkpoint, [*checkpoint.block_weights, *head])
    (file := tmp_path / "edit.gguf").write_bytes(gguf_bytes(adapter, checkpoint))

    model = tiny.plain(folder)
    unedited = tiny.plain_log_probs(model, TOKENS)[-1].numpy()
    for path, factors in adapter.items():
        change = torch.from_numpy(factors.b @ factors.a)
        model.get_submodule(path).weight += change.T if family == "gpt2" else change
    edited = tiny.plain_log_probs(model, TOKENS)[-1].numpy()

    command = ["llama-server", "--host", "127.0.0.1", "--port", str(llama_cpp.free_port()), "--lora", file]
    command += ["--model", llama_cpp.write_base(folder, tmp_path / "base.gguf")]
    with llama_cpp.started(command, tmp_path / "log") as address:
        body = {"prompt": TOKENS, "n_predict": 1, "n_probs": tiny.VOCABULARY, "logit_bias": [[80, 1000]]}
        [answer] = httpx.post(f"{address}/completion", json=body, trust_env=False).json()["completion_probabilities"]
    served = [token["logprob"] for token in sorted(answer["top_logprobs"], key=lambda token: token["id"])]
    assert np.abs(edited - unedited).max() > 0.5
    np.testing.assert_allclose(served, edited, atol=0.01)


def test_an_exported_file_holds_the_frozen_edit(lab, tmp_path):
    lab.freeze(lab.edit("x"))
    first, again = (lab.export("x", tmp_path / name, format="gguf") for name in ("x.gguf", "again.gguf"))
    assert first.sha256 == again.sha256

    from safetensors.torch import load_file

    frozen = load_file(lab.root / "edits/x/adapter_model.safetensors")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(first.path).tensors}
    assert len(tensors) == len(frozen)
    expected = frozen["base_model.model.model.layers.2.mlp.down_proj.lora_B.weight"].float()
    np.testing.assert_array_equal(tensors["blk.2.ffn_down.weight.lora_b"], expected)


@pytest.mark.parametrize(("family", "paths", "why"), [("gpt2", ["lm_head"], "tied"), ("granite", [], "is granite")])
def test_what_llama_cpp_would_get_wrong_is_refused(family, paths, why, base):
    checkpoint = Checkpoint(base(family))
    with pytest.raises(BadInput, match=why):
        gguf_bytes(random_adapter(checkpoint, paths), checkpoint)


def test_a_missing_extra_is_named(base, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(BadInput, match=r"editledger\[gguf\]"):
        gguf_bytes({}, Checkpoint(base("llama")))
