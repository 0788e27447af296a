"""What a recipe may ask of the engine, against hooks on stock transformers and PEFT."""

import pytest
import torch
from test_engine import checkpoint, random_adapter, sequences, with_peft  # noqa: F401

from editledger.engine import core, tiles
from editledger.engine.gradients import AddedVectors, differentiable_log_probs
from editledger.engine.moments import second_moments
from editledger.engine.score import activations
from editledger.engine.start import start_engine
from editledger.engine.updates import Updates
from editledger.errors import BadInput
from editledger.models import kernels
from editledger.models.architectures import layer_of
from editledger.models.checkpoint import Checkpoint
from editledger.models.nf4 import converted


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(tiles, "_TILE", 5)
    monkeypatch.setattr(core.Engine, "chunk_tokens", 30)
    monkeypatch.setattr(core.Engine, "tree_tokens", 40)


def with_champion(stored, folder):
    """Our engine with a champion's updates, and the stock model under the same adapter."""
    engine, champion = start_engine(stored, "float32", "cpu"), random_adapter(stored, 1, layers=(0, 1, 3))
    updates = engine.within_memory(lambda: Updates(engine, [{}], champion))
    return engine, updates, with_peft(stored, champion, folder).base_model.model


def hooked_rows(model, paths, texts):
    seen = {side: {path: [] for path in paths} for side in ("input", "output")}
    for path in paths:

        def note(_, x, y, path=path):
            seen["input"][path].append(x[0][0].clone())
            seen["output"][path].append(y[0].clone())

        model.get_submodule(path).register_forward_hook(note)
    with torch.no_grad():
        for tokens in texts:
            model(input_ids=torch.tensor([tokens]))
    return {side: {path: torch.cat(rows) for path, rows in by_path.items()} for side, by_path in seen.items()}


def test_activations_reach_every_matrix_and_the_residual_stream(checkpoint, tmp_path):  # noqa: F811
    engine, updates, model = with_champion(checkpoint, tmp_path / "champion")
    paths = [*checkpoint.block_weights, *(checkpoint.architecture.site(layer, "block") for layer in range(4))]
    modules, texts = {path: layer_of(path) for path in paths} | {"lm_head": 4}, sequences(5)
    everywhere = [range(len(tokens)) for tokens in texts]
    ours = engine.within_memory(lambda: activations(engine, updates, texts, everywhere, modules, ["input", "output"]))
    torch.testing.assert_close(ours, hooked_rows(model, modules, texts), atol=2e-4, rtol=1e-4)


def test_second_moments_count_every_position_of_every_sequence(checkpoint, tmp_path):  # noqa: F811
    engine, updates, model = with_champion(checkpoint, tmp_path / "champion")
    modules = {checkpoint.architecture.writer(1, "mlp"): 1, checkpoint.architecture.writer(2, "attn"): 2, "lm_head": 4}
    texts = [*sequences(), sequences()[3]]
    ours = engine.within_memory(lambda: second_moments(engine, updates, texts, modules))
    expected = {path: x.T @ x / len(x) for path, x in hooked_rows(model, modules, texts)["input"].items()}
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_second_moments_run_no_later_block(checkpoint):  # noqa: F811
    engine, ran = start_engine(checkpoint, "float32", "cpu"), set()
    for layer in range(4):
        engine.modules[checkpoint.architecture.writer(layer, "mlp")].register_forward_hook(
            lambda *_, layer=layer: ran.add(layer)
        )
    wanted = {checkpoint.architecture.writer(1, "mlp"): 1}
    engine.within_memory(lambda: second_moments(engine, Updates(engine, [{}]), sequences(), wanted))
    assert ran == {0, 1}


TEXTS = [*sequences(5), sequences()[0]]
ADDED = [[3], [1, 2], [], [0], [2], [3]]
READ = [[1, 12], [len(TEXTS[1]) - 1], [2], [], [2], [12]]


def stock_log_probs(model, path, vectors):
    rows, first = [], 0
    for tokens, added, read in zip(TEXTS, ADDED, READ, strict=True):
        own = torch.zeros(len(tokens), vectors.shape[1])
        own[added] = vectors[first : first + len(added)]
        first += len(added)
        with model.get_submodule(path).register_forward_hook(lambda _, x, y, own=own: y + own):
            rows.append(model(input_ids=torch.tensor([tokens])).logits[0, read].log_softmax(-1))
    return torch.cat(rows)


def assert_same_gradients(engine, updates, model, path):
    prepared = engine.within_memory(lambda: AddedVectors(engine, updates, TEXTS, path, ADDED, READ))
    for seed in range(2):  # the second step must find nothing left of the first
        vectors = torch.randn(6, 64, generator=torch.Generator().manual_seed(seed), requires_grad=True)
        ours, theirs = prepared.log_probs(vectors), stock_log_probs(model, path, vectors)
        torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
        gradients = [torch.autograd.grad(scores[:, 7].sum(), vectors)[0] for scores in (ours, theirs)]
        assert gradients[1].abs().max() > 1e-3
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("layer", "site"), [(1, "mlp"), (0, "block"), (2, "attn"), (3, "block")])
def test_gradients_are_those_of_a_hook_on_the_stock_model(checkpoint, tmp_path, layer, site):  # noqa: F811
    architecture = checkpoint.architecture
    path = architecture.site(layer, site) if site == "block" else architecture.writer(layer, site)
    assert_same_gradients(*with_champion(checkpoint, tmp_path / "champion"), path)


@pytest.mark.parametrize("patch", [("available", lambda: 0), ("_onednn_serves", lambda _: False)])
def test_gradients_pass_through_nf4_that_stays_packed(base, tmp_path, monkeypatch, patch):
    monkeypatch.setattr(kernels, *patch)
    stored = converted(Checkpoint(base("llama")))
    assert_same_gradients(*with_champion(stored, tmp_path), stored.architecture.writer(1, "mlp"))


def test_a_step_of_an_optimisation_runs_no_block_below_its_module(base):
    engine, ran = start_engine(Checkpoint(base("llama")), "float32", "cpu"), set()
    prepared = AddedVectors(engine, Updates(engine, [{}]), TEXTS, "model.layers.2.mlp.down_proj", ADDED, READ)
    for layer, block in enumerate(engine.blocks):
        block.mlp.register_forward_hook(lambda *_, layer=layer: ran.add(layer))
    prepared.log_probs(torch.zeros(6, 64, requires_grad=True)).sum().backward()
    assert ran == {2, 3}


@pytest.mark.parametrize(
    ("path", "added", "shape", "message"),
    [
        ("lm_head", [0], (1, 64), "is neither"),
        ("model.layers.1", [3], (1, 64), "outside a sequence of 3"),
        ("model.layers.1", [1, 1], (2, 64), "twice"),
        ("model.layers.1", [1], (2, 64), "need a vector each"),
        ("model.layers.1", [1], (1, 5), "writes 64 dimensions"),
    ],
)
def test_a_misplaced_vector_is_refused(base, path, added, shape, message):
    engine = start_engine(Checkpoint(base("llama")), "float32", "cpu")
    with pytest.raises(BadInput, match=message):
        differentiable_log_probs(engine, Updates(engine, [{}]), [[2, 9, 8]], path, [added], torch.zeros(shape), [[2]])
