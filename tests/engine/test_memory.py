"""What decoding holds, counted tensor by tensor."""

import gc
import weakref

import numpy as np
import pytest

import memory_count
import tiny
from benchmark.synthetic import gemma_config
from devices import PeakCounter
from editledger.engine import core, start, tiles
from editledger.engine.decode import decode
from editledger.engine.kv_cache import KvCache
from editledger.engine.score import log_probs
from editledger.engine.start import start_engine
from editledger.engine.updates import Updates
from editledger.models.checkpoint import Checkpoint
from editledger.models.footprint import peak_bytes, weight_bytes
from editledger.models.tokens import Request
from references import DYNAMIC_ROPE


def test_a_prefill_holds_only_the_window_of_the_sliding_layers_behind_it(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", memory_count.fused_attention)
    engine = memory_count.hollow_engine(tmp_path, gemma_config(6, tiny=False))
    peaks = {tokens: memory_count.decoding_peak(engine, 2, tokens) for tokens in (8192, 16384)}
    per_token = (peaks[16384] - peaks[8192]) / 8192
    sliding, full, state = 16384, 8192, 2 * 5376  # one token's bytes in a layer's cache, and in the residual stream
    assert per_token < 2 * full + 2 * sliding + 4 * state  # holding all five layers would add 3 x sliding more
    estimate = peak_bytes(engine.checkpoint, "bfloat16", 2, 16384) - weight_bytes(engine.checkpoint, "bfloat16")
    assert estimate == pytest.approx(peaks[16384], rel=0.3)


def test_a_long_reply_is_not_charged_to_the_prefill(base, monkeypatch):
    engine = start_engine(Checkpoint(base("mistral", sliding_window=8)), "float32", "cpu")
    monkeypatch.setattr(core.Engine, "spare_bytes", lambda _: 1_000_000)
    prompts = [[2, 5 + i, 9, 9, 9, 9, 9, 9] for i in range(200)]
    short, long = (KvCache(engine, Updates(engine, [{}]), prompts, length).capacity for length in (16, 16_000))
    assert 1 < short == long < 200


def test_masks_are_built_once_for_all_layers_and_arms(base, monkeypatch):
    engine, built = start_engine(Checkpoint(base("gemma3_text", sliding_window=600)), "float32", "cpu"), []
    additive = tiles.additive
    monkeypatch.setattr(tiles, "additive", lambda *args: built.append(args) or additive(*args))
    tokens = [2, *np.random.default_rng(0).integers(5, tiny.VOCABULARY, 4096).tolist()]
    updates = Updates(engine, [{}] * 3, apart={1, 2})
    [scores] = engine.within_memory(lambda: log_probs(engine, updates, [(tokens, 1)]))
    assert len(built) < 60  # for 40 tiles in each of 4 layers and 3 arms
    stock = tiny.plain_log_probs(tiny.plain(engine.checkpoint.folder), tokens)[range(4096), tokens[1:]]
    np.testing.assert_allclose(scores, np.tile(stock, (3, 1)), atol=1e-4)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_plain_batches_keep_to_their_budget(tmp_path, monkeypatch, attention):
    engine = start_engine(Checkpoint(tiny.save(tmp_path, "llama", rope_parameters=DYNAMIC_ROPE)), "float32", "cpu")
    assert engine.attention == "sdpa"
    engine.use_attention(attention)
    monkeypatch.setattr(core.Engine, "spare_bytes", lambda _: 50_000_000)
    requests = [Request([2, *[5 + i] * (409 - i % 2)], 3) for i in range(42)]
    with PeakCounter() as counter:
        engine.within_memory(lambda: decode(engine, Updates(engine, [{}, {}]), requests))
    assert 10_000_000 < counter.peak < 50_000_000


@pytest.mark.parametrize("recipe", ["writer-subspace", "keyed-write", "contrast"])
def test_a_loaded_base_does_not_outlast_its_command(lab, monkeypatch, recipe):
    models, load = [], start.load_model

    def watched(*args):
        model = load(*args)
        models.append(weakref.ref(model.lm_head))
        return model

    monkeypatch.setattr(start, "load_model", watched)
    gc.disable()
    try:
        lab.freeze(lab.edit("x", recipe))
        lab.run("x")
        assert len(models) == 2 and not any(model() for model in models)
    finally:
        gc.enable()


def test_a_dry_run_estimates_the_peak(lab):
    [cost] = lab.dry_run(lab.freeze(lab.edit("x"))[0].name)
    weights = weight_bytes(Checkpoint(lab.root / lab.model), "float32")
    assert weights < cost.peak_bytes < 3 * weights
