"""The check at loading, and what a base falls back on."""

import json
import shutil

import numpy as np
import pytest
import torch

import agreement
import every_family
import tiny
from editledger.engine import core
from editledger.engine.decode import decode
from editledger.engine.score import log_probs
from editledger.engine.start import describe, start_engine
from editledger.engine.updates import Updates
from editledger.errors import BadInput, Unfinished
from editledger.models import devices, kernels, loading
from editledger.models.checkpoint import Checkpoint
from editledger.models.footprint import weight_bytes
from editledger.models.skeleton import require_runnable
from editledger.models.tokens import Request

LONG = [2, *np.random.default_rng(0).integers(5, tiny.VOCABULARY, 59).tolist()]


def changed(folder, copy, file="config.json", **settings):
    shutil.copytree(folder, copy)
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | settings))
    return Checkpoint(copy)


def score_error(engine, texts):
    model = tiny.plain(engine.checkpoint.folder)
    ours = engine.within_memory(lambda: log_probs(engine, Updates(engine, [{}]), [(tokens, 1) for tokens in texts]))
    stock = [agreement.stock_scores(model, tokens[:-1])[range(len(tokens) - 1), tokens[1:]] for tokens in texts]
    return max(np.abs(own[0] - theirs.numpy()).max() for own, theirs in zip(ours, stock, strict=True))


@pytest.mark.parametrize(("family", "window"), [("llama", None), ("mistral", 16)])
def test_a_window_counts_only_where_the_model_masks_by_it(base, tmp_path, family, window):
    engine = start_engine(changed(base(family), tmp_path / "base", sliding_window=16), "float32", "cpu")
    assert (engine.plain, engine.windows) == (None, [window] * 4)
    assert score_error(engine, [LONG]) < 1e-4


def test_a_window_far_longer_than_the_check_is_read_exactly(base):
    engine = start_engine(Checkpoint(base("gemma3", sliding_window=20_000)), "float32", "cpu")
    assert engine.windows == [20_000, None] * 2


def test_a_mask_that_is_no_window_is_left_to_transformers(base, monkeypatch):
    def strided(*_):
        return lambda batch, head, query, key: (key <= query) & ((query - key < 16) | (key % 8 == 0))

    monkeypatch.setattr("transformers.masking_utils.sliding_window_causal_mask_function", strided)
    engine = start_engine(Checkpoint(base("mistral", sliding_window=16)), "float32", "cpu")
    assert "neither causal nor a sliding window" in engine.plain
    assert score_error(engine, [LONG]) < 1e-4


def test_under_longrope_no_reply_or_score_depends_on_its_company(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [6.0] * 8}
    sizes = {"max_position_embeddings": 256, "original_max_position_embeddings": 24}
    folder = every_family.save(tmp_path, "phi3", rope_parameters=rope, **sizes)
    engine, model = start_engine(Checkpoint(folder), "float32", "cpu"), tiny.plain(folder)
    assert engine.rotary_switch == 24
    assert score_error(engine, [LONG[:length] for length in (8, 25, 26, 60)]) < 1e-4

    # One ends early beside a long reply, two end at the switch, two cross it, and two start past it.
    requests = [
        Request(LONG[:n], budget) for n, budget in [(22, 2), (4, 20), (20, 5), (21, 8), (24, 3), (25, 4), (50, 6)]
    ]
    replies = engine.within_memory(lambda: decode(engine, Updates(engine, [{}]), requests))
    for request, [reply] in zip(requests, replies, strict=True):
        assert len(reply) == request.budget
        for at, token in enumerate(reply):
            assert token == agreement.stock_scores(model, request.prompt + reply[:at])[-1].argmax()


@pytest.mark.parametrize(("owner", "name"), [(kernels._PackedLinear, "_forward"), (kernels, "_gelu")])
def test_after_a_fault_in_a_tuned_kernel_the_base_is_stock_transformers(base, monkeypatch, owner, name):
    if name == "_forward" and not kernels._onednn_serves(torch.float32):
        pytest.skip("this processor keeps the stock linear layers")
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: 1.2 * right(*args))
    engine = start_engine(Checkpoint(base("gpt2")), "float32", "cpu")
    assert "off by" in describe(engine)["engine"]
    assert score_error(engine, [LONG]) < 1e-4


def test_the_loss_of_the_private_switch_of_attention_costs_only_speed(base, tmp_path, monkeypatch):
    monkeypatch.setattr(core.Engine, "use_attention", lambda *_: None)
    engine = start_engine(Checkpoint(base("gemma2")), "float32", "cpu")
    assert engine.plain and max(agreement.stage_gaps(engine, tmp_path)) < 1e-4


@pytest.mark.parametrize(("ignored", "kept"), [("attention_mask", (True, False)), ("cache", (False, True))])
def test_a_base_that_mishandles_padding_or_its_cache_decodes_without_it(base, tmp_path, monkeypatch, ignored, kept):
    load = loading.load_model

    def careless(*args):
        model = load(*args)
        model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {ignored: None}), with_kwargs=True)
        return model

    monkeypatch.setattr("editledger.engine.start.load_model", careless)
    monkeypatch.setattr("editledger.engine.start.obstacle", lambda _: "the test says so")
    engine = start_engine(Checkpoint(base("llama")), "float32", "cpu")
    assert (engine.keeps_cache, engine.pads) == kept
    assert max(agreement.stage_gaps(engine, tmp_path)) < 1e-4


def test_decoding_settings_that_are_ignored_are_stated(base, tmp_path):
    assert "decoding" not in describe(start_engine(Checkpoint(base("llama")), "float32", "cpu"))
    checkpoint = changed(base("llama"), tmp_path / "base", "generation_config.json", repetition_penalty=1.3, top_p=1)
    engine = start_engine(checkpoint, "float32", "cpu")
    assert describe(engine)["decoding"] == "ignores the base's repetition_penalty = 1.3"
    assert max(agreement.stage_gaps(engine, tmp_path / "edit")) < 1e-4


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"intermediate_size": 96}, r"does not fit its weights.*down_proj as \[64, 96\] where \[64, 128\]"),
        ({"vocab_size": 500}, r"does not fit its weights.*embeddings of \[500, 64\]"),
        ({"num_hidden_layers": 3}, "does not fit its weights.*3 layers where 4"),
        ({"hidden_size": "wide"}, "refuses the config.json.*hidden_size"),
    ],
)
def test_a_config_that_does_not_fit_its_weights_is_named(base, tmp_path, setting, cause):
    checkpoint = changed(base("llama"), tmp_path / "base", **setting)
    with pytest.raises(BadInput, match=cause):
        require_runnable(checkpoint)
    with pytest.raises(BadInput, match=cause):
        start_engine(checkpoint, "float32", "cpu")


def test_weights_that_cannot_fit_are_not_loaded_and_what_would_fit_is_named(base, monkeypatch):
    checkpoint = Checkpoint(base("llama"))
    assert weight_bytes(checkpoint, "float32") == sum(own.nbytes for own in tiny.plain(base("llama")).parameters())
    monkeypatch.setattr(devices, "available", lambda: weight_bytes(checkpoint, "float32") // 3)
    with pytest.raises(Unfinished, match=r'An entry with quantize = "nf4" in bfloat16 \(.*\) would fit'):
        start_engine(checkpoint, "float32", "cpu")


@pytest.mark.parametrize("place", ["editledger.models.loading._from_pretrained", "editledger.engine.walk.Walk.advance"])
def test_running_out_of_memory_at_loading_is_no_traceback_and_no_fallback(base, monkeypatch, place):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(place, exhausted)
    with pytest.raises(Unfinished, match="Memory ran out"):
        start_engine(Checkpoint(base("llama")), "float32", "cpu")


def test_cudnn_attention_is_off_while_a_base_runs_and_only_then(base):
    engine = start_engine(Checkpoint(base("llama")), "float32", "cpu")
    assert not engine.within_memory(torch.backends.cuda.cudnn_sdp_enabled)
    assert torch.backends.cuda.cudnn_sdp_enabled()
