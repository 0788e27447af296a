"""Steering adds what a plain hook adds, as nearly as it reports, and llama.cpp reads its control vectors alike."""

from pathlib import Path

import gguf
import httpx
import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.numpy import save_file

import llama_cpp
import tiny
from editledger import BadInput
from editledger.fitting import constant_keys
from editledger.formats.pairs import read_pairs
from editledger.models.positions import split_of
from lab import Lab
from references import chat, ids

TOKENS = [2, *ids("The rain fell on the garden, and the river rose by morning.")]
VECTORS = np.random.default_rng(0).normal(0, 0.5, (4, 64)).astype(np.float32)


@pytest.fixture(autouse=True)
def fewer_samples(monkeypatch):
    monkeypatch.setattr(constant_keys, "_SAMPLED_TOKENS", 2000)


def draft(lab, name="x", **keys):
    return lab.edit(name, "steering", edit={"size": None, "controls": 1} | keys)


def given(lab, tensors, name="x", **keys):
    save_file(tensors, lab.root / "materials/v.safetensors")
    return draft(lab, name, vector="materials/v.safetensors", **keys)


def exported(lab, name="x"):
    lab.freeze(name)
    path = lab.export(name, lab.root / f"materials/{name}.gguf", format="control-vector").path
    return {int(own.name.removeprefix("direction.")): own.data for own in gguf.GGUFReader(path).tensors}


def assert_close(found, expected):
    """The adapter's factors are in bfloat16."""
    assert list(found) == list(expected)
    for layer, vector in expected.items():
        assert np.linalg.norm(found[layer] - vector) < 0.01 * np.linalg.norm(vector)


def states(model, tokens, layer):
    return model(torch.tensor([tokens]), output_hidden_states=True).hidden_states[layer + 1][0].detach()


@pytest.mark.parametrize("method", ["mean", "principal"])
def test_the_vectors_are_the_stock_models_differences(lab, method):
    found = exported(lab, draft(lab, pairs="materials/pairs.jsonl", layers="1-2", gain=-2, method=method))
    model, expected = tiny.plain(Path(lab.model)), {}
    pairs = [pair for pair in read_pairs(lab.root / "materials/pairs.jsonl") if split_of(pair.id) == "fit"]
    for layer in 1, 2:
        rows = [states(model, chat(p.positive), layer)[-1] - states(model, chat(p.negative), layer)[-1] for p in pairs]
        mean, top = np.mean(rows, 0), np.linalg.svd(np.array(rows)).Vh[0]
        expected[layer] = -2 * (mean if method == "mean" else (mean @ top) * top)
    assert_close(found, expected)


@pytest.mark.parametrize(("family", "changes"), [("gpt2", {}), ("granite", {"residual_multiplier": 0.25})])
def test_stock_peft_adds_the_vector_at_every_position_as_nearly_as_the_fit_says(base, tmp_path, family, changes):
    lab = Lab(tmp_path, base(family, **changes))
    assert_close(exported(lab, given(lab, {"v": VECTORS[0]}, layers="1")), {1: VECTORS[0]})
    plain = tiny.plain(Path(lab.model))
    steered = PeftModel.from_pretrained(tiny.plain(Path(lab.model)), lab.root / "edits/x")
    added = (states(steered, TOKENS, 1) - states(plain, TOKENS, 1)).numpy()
    strengths = added @ VECTORS[0] / (VECTORS[0] @ VECTORS[0])
    assert np.linalg.norm(added - np.outer(strengths, VECTORS[0])) < 0.01 * np.linalg.norm(added)
    error = lab.show("x").fit["diagnostics"]["key_error"]
    assert error < 0.05 or family == "granite"  # a random gated MLP has nothing constant to read
    assert np.sqrt(np.mean((strengths - 1) ** 2)) == pytest.approx(error, rel=0.5)


def test_each_layout_of_a_vector_file_gives_the_same_vectors(lab):
    expected = {1: VECTORS[1], 3: VECTORS[3]}
    assert_close(exported(lab, given(lab, {"layer.3": VECTORS[3], "layer.1": VECTORS[1]}, "named")), expected)
    assert_close(exported(lab, given(lab, {"all": VECTORS}, "matrix", layers="1, 3")), expected)
    assert_close(exported(lab, draft(lab, "again", vector="materials/named.gguf")), expected)


@llama_cpp.needed
def test_llama_cpp_adds_an_exported_control_vector_where_a_hook_does(lab, tmp_path):
    exported(lab, given(lab, {"direction.1": VECTORS[1], "direction.2": VECTORS[2]}))
    model = tiny.plain(Path(lab.model))
    unsteered = tiny.plain_log_probs(model, TOKENS)[-1].numpy()
    for layer in 1, 2:
        model.model.layers[layer].register_forward_hook(lambda _, __, y, at=layer: y + torch.tensor(VECTORS[at]))
    expected = tiny.plain_log_probs(model, TOKENS)[-1].numpy()

    command = ["llama-server", "--host", "127.0.0.1", "--port", str(llama_cpp.free_port())]
    command += ["--model", llama_cpp.write_base(Path(lab.model), tmp_path / "base.gguf")]
    with llama_cpp.started([*command, "--control-vector", lab.root / "materials/x.gguf"], tmp_path / "log") as address:
        body = {"prompt": TOKENS, "n_predict": 1, "n_probs": tiny.VOCABULARY, "logit_bias": [[80, 1000]]}
        [answer] = httpx.post(f"{address}/completion", json=body, trust_env=False).json()["completion_probabilities"]
    served = [token["logprob"] for token in sorted(answer["top_logprobs"], key=lambda token: token["id"])]
    assert np.abs(expected - unsteered).max() > 0.5
    np.testing.assert_allclose(served, expected, atol=0.01)


@pytest.mark.parametrize(
    ("family", "tensors", "keys", "message"),
    [
        ("llama", {"v": VECTORS[0]}, {}, "Give `layers`"),
        ("llama", {"v": VECTORS[0, :32]}, {"layers": "1"}, r"shape \[32\], and this base needs 64"),
        ("llama", {"v": VECTORS[:3]}, {}, "a row for each of the 4 layers"),
        ("llama", {"direction.1": VECTORS[0]}, {"layers": "2"}, "no vector for layer 2"),
        ("llama", {"direction.7": VECTORS[0]}, {}, "Layer 7 is out of range"),
        ("gemma2", {"direction.1": VECTORS[0]}, {}, "a norm or a mixture of experts follows"),
    ],
)
def test_a_vector_that_cannot_be_added_is_refused(base, tmp_path, family, tensors, keys, message):
    lab = Lab(tmp_path, base(family))
    with pytest.raises(BadInput, match=message):
        lab.fit(given(lab, tensors, **keys))


def test_only_steering_is_a_control_vector(lab):
    with pytest.raises(BadInput, match="Only a `steering` edit"):
        exported(lab, lab.edit("x", "contrast"))
