"""The engine against stock transformers and PEFT, one sequence at a time."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel

import tiny
from editledger.adapters.factors import Factors, scaled, stack, zeros_like
from editledger.adapters.lora import lora_files, write_folder
from editledger.engine import core, prefix_cache, tiles
from editledger.engine.decode import decode
from editledger.engine.score import activations, log_probs
from editledger.engine.start import describe, start_engine
from editledger.engine.tree import Tree, forests
from editledger.engine.updates import Updates
from editledger.errors import BadInput, InvalidRun
from editledger.models.checkpoint import Checkpoint
from editledger.models.locate import locate
from editledger.models.nf4 import converted
from editledger.models.tokens import Request
from editledger.schema.base import Base
from references import DYNAMIC_ROPE, greedy


def sequences(count=9, seed=0):
    """Branching at several depths, and longer than the window of 4."""
    chance = random.Random(seed)
    made = [[2, *chance.choices(range(5, tiny.VOCABULARY), k=12)]]
    while len(made) < count:
        stem = chance.choice(made)[: chance.randint(1, 10)]
        made.append(stem + chance.choices(range(5, tiny.VOCABULARY), k=chance.randint(2, 9)))
    return made


def random_adapter(checkpoint, seed, layers=(1, 2, 3)):
    chance = np.random.default_rng(seed)
    paths = [checkpoint.architecture.writer(layer, kind) for layer in layers for kind in ("attn", "mlp")]
    shapes = {path: checkpoint.matrix(path).shape for path in paths}
    return {
        path: Factors(*(chance.normal(0, 0.15, shape).astype(np.float32) for shape in ((2, width), (out, 2))))
        for path, (out, width) in shapes.items()
    }


def with_peft(checkpoint, adapter, folder):
    write_folder(folder, lora_files(adapter, "tiny", checkpoint))
    return PeftModel.from_pretrained(tiny.plain(checkpoint.folder), folder)


@pytest.fixture(params=[*tiny.FAMILIES, "nf4", "plain"])
def checkpoint(request, base, tmp_path):
    if request.param == "plain":
        return Checkpoint(tiny.save(tmp_path / "base", "llama", rope_parameters=DYNAMIC_ROPE))
    return converted(Checkpoint(base("gemma4"))) if request.param == "nf4" else Checkpoint(base(request.param))


def test_every_arm_scores_and_decodes_as_peft_does_alone(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "_TILE", 5)
    monkeypatch.setattr(core.Engine, "chunk_tokens", 14)
    monkeypatch.setattr(core.Engine, "tree_tokens", 40)
    monkeypatch.setattr(core.Engine, "head_rows", 7)
    monkeypatch.setattr("editledger.engine.kv_cache._MOST_ROWS", 12)
    engine = start_engine(checkpoint, "float32", "cpu")
    assert describe(engine)["engine"].startswith("plain" if "dynamic" in str(checkpoint.config) else "token tree")
    edit = random_adapter(checkpoint, 1, layers=(1, 3))
    adapters = [zeros_like(edit), edit, random_adapter(checkpoint, 2, layers=(2, 3))]
    updates = Updates(engine, adapters, apart={2})
    texts = sequences()
    requests = [Request(tokens, 2 + i % 5) for i, tokens in enumerate(texts)]
    scores = engine.within_memory(lambda: log_probs(engine, updates, [(tokens, 1) for tokens in texts]))
    replies = engine.within_memory(lambda: decode(engine, updates, requests))

    assert updates.fork == 1
    for arm, adapter in enumerate(adapters):
        reference = with_peft(checkpoint, adapter, tmp_path / str(arm))
        for request, score, reply in zip(requests, scores, replies, strict=True):
            tokens = request.prompt
            expected = tiny.plain_log_probs(reference, tokens)[range(len(tokens) - 1), tokens[1:]]
            np.testing.assert_allclose(score[arm], expected, atol=1e-4)
            assert reply[arm] == greedy(reference, tokens, request.budget)
    assert np.abs(scores[0][1] - scores[0][0]).max() > 0.01


@pytest.mark.parametrize("opening", [3, 11])
def test_rows_that_share_an_opening_decode_as_peft_does_alone(checkpoint, tmp_path, monkeypatch, opening):
    """Shorter and longer than the window of 4. Rows join in several rounds, and one prompt is a prefix of the rest."""
    monkeypatch.setattr(prefix_cache, "_SHORTEST", 2)
    monkeypatch.setattr("editledger.engine.kv_cache._MOST_ROWS", 16)
    engine, held = start_engine(checkpoint, "float32", "cpu"), []
    hold = prefix_cache.PrefixCache.hold
    monkeypatch.setattr(prefix_cache.PrefixCache, "hold", lambda own, *args: held.append(len(own)) or hold(own, *args))
    edit = random_adapter(checkpoint, 1, layers=(1, 3))
    adapters = [{}, edit, random_adapter(checkpoint, 2, layers=(2, 3)), zeros_like(edit)]
    champion = random_adapter(checkpoint, 3, layers=(0, 3))
    texts = [sequences(seed=1)[0][:opening] + tail for tail in ([2], *sequences(7))]
    requests = [Request(tokens, 7 - i % 5) for i, tokens in enumerate(texts)]
    replies = engine.within_memory(lambda: decode(engine, Updates(engine, adapters, champion, {2}), requests))

    assert set(held) == (set() if engine.plain else {opening})
    for arm in range(3):
        model = with_peft(checkpoint, stack([champion, adapters[arm]]), tmp_path / str(arm))
        assert [reply[arm] for reply in replies] == [greedy(model, r.prompt, r.budget) for r in requests]
    assert all(reply[0] == reply[3] for reply in replies)
    assert any(reply[0] != reply[1] != reply[2] for reply in replies)


def rows_through(engine, layer):
    """Filled with the number of tokens in each call of a block's MLP."""
    seen = []
    engine.modules[engine.architecture.writer(layer, "mlp")].register_forward_pre_hook(
        lambda _, args: seen.append(args[0].shape[:-1].numel())
    )
    return seen


def test_below_the_fork_each_distinct_history_is_decoded_once(base):
    engine = start_engine(Checkpoint(base("llama")), "float32", "cpu")
    edits = [scaled(random_adapter(engine.checkpoint, seed, layers=(2, 3)), 0.2) for seed in range(4)]
    below, above = rows_through(engine, 1), rows_through(engine, 2)
    updates, requests = Updates(engine, [{}, {}, *edits], apart={1}), [Request(text, 6) for text in sequences()]
    replies = engine.within_memory(lambda: decode(engine, updates, requests))
    rows = [(i, arm == 1, reply) for i, by_arm in enumerate(replies) for arm, reply in enumerate(by_arm)]
    going = [[(i, apart, tuple(reply[:n])) for i, apart, reply in rows if len(reply) > n] for n in range(1, 6)]
    assert above[-5:] == [len(step) for step in going]
    assert below[-5:] == [len(set(step)) for step in going]
    assert 18 < below[-1] < above[-1]


def test_each_of_several_openings_is_held_once_for_an_arm(base, monkeypatch):
    monkeypatch.setattr(prefix_cache, "_WORTH_A_BATCH", 8)
    monkeypatch.setattr(prefix_cache, "_SHORTEST", 8)
    engine, held = start_engine(Checkpoint(base("gemma3_text")), "float32", "cpu"), set()
    hold = prefix_cache.PrefixCache.hold
    monkeypatch.setattr(prefix_cache.PrefixCache, "hold", lambda own, *args: held.add(len(own)) or hold(own, *args))
    openings = [sequences(seed=1)[0], sequences(seed=2)[0][:11]]
    texts = [[*opening, 10 + i, 9] for i in range(4) for opening in openings] + sequences(2, seed=3)
    updates = Updates(engine, [{}, {}])
    replies = engine.within_memory(lambda: decode(engine, updates, [Request(text, 4) for text in texts]))
    assert held >= {13, 11}
    assert [reply[1] for reply in replies] == [greedy(tiny.plain(base("gemma3_text")), text, 4) for text in texts]


def test_memory_that_was_never_written_reaches_no_reply(base, monkeypatch):
    """Rows of unlike lengths part, leave and join, in a cache that begins as NaN."""
    monkeypatch.setattr("editledger.engine.kv_cache._MOST_ROWS", 12)
    engine, chance = start_engine(Checkpoint(base("gemma3_text")), "float32", "cpu"), random.Random(0)
    updates = Updates(engine, [{}, *(random_adapter(engine.checkpoint, seed, layers=(2, 3)) for seed in (1, 2))])
    requests = [Request(text[: chance.randint(1, 14)], chance.randint(1, 9)) for text in sequences(30)]
    alone = [engine.within_memory(lambda one=one: decode(engine, updates, [one]))[0] for one in requests]
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda self, *shape: self.new_full(shape, torch.nan))
    assert engine.within_memory(lambda: decode(engine, updates, requests)) == alone


@pytest.mark.parametrize("side", ["input", "output"])
def test_captured_activations_are_those_of_a_forward_hook(checkpoint, side):
    engine = start_engine(checkpoint, "float32", "cpu")
    path, texts = checkpoint.architecture.writer(2, "mlp"), sequences(4)
    positions = [[0, len(tokens) - 1] for tokens in texts]
    ours = engine.within_memory(lambda: activations(engine, Updates(engine, [{}]), texts, positions, {path: 2}, [side]))
    model, seen = tiny.plain(checkpoint.folder), []
    model.get_submodule(path).register_forward_hook(
        lambda _, x, y: seen.append((y if side == "output" else x[0])[0, [0, -1]])
    )
    for tokens in texts:
        tiny.plain_log_probs(model, tokens)
    torch.testing.assert_close(ours[side][path], torch.cat(seen), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shallow", [0, 128])
@pytest.mark.parametrize("seed", range(3))
def test_a_few_positions_score_as_they_do_in_the_stock_model(checkpoint, monkeypatch, shallow, seed):
    monkeypatch.setattr(tiles, "_TILE", 3 + seed)
    monkeypatch.setattr(tiles, "_SHALLOW", shallow)
    monkeypatch.setattr(core.Engine, "chunk_tokens", 17)
    engine, model = start_engine(checkpoint, "float32", "cpu"), tiny.plain(checkpoint.folder)
    continued = [(tokens, len(tokens) - 1 - number % 2) for number, tokens in enumerate(sequences(12, seed))]
    ours = engine.within_memory(lambda: log_probs(engine, Updates(engine, [{}]), continued))
    for (tokens, start), [values] in zip(continued, ours, strict=True):
        stock = tiny.plain_log_probs(model, tokens)[range(start - 1, len(tokens) - 1), tokens[start:]]
        np.testing.assert_allclose(values, stock, atol=1e-4)


def test_only_positions_that_are_read_pass_the_last_blocks_attention(base):
    engine, texts = start_engine(Checkpoint(base("llama")), "float32", "cpu"), sequences()
    earlier, last = rows_through(engine, 2), rows_through(engine, 3)
    engine.within_memory(lambda: log_probs(engine, Updates(engine, [{}]), [(text, len(text) - 1) for text in texts]))
    assert sum(earlier) == len({tuple(text[:end]) for text in texts for end in range(1, len(text))})
    assert sum(last) == len({tuple(text[:-1]) for text in texts})


def test_a_tree_that_disagrees_with_the_plain_forward_is_not_used(base, monkeypatch):
    monkeypatch.setattr(tiles, "additive", lambda visible, dtype: torch.zeros(visible.shape))
    assert "off by" in start_engine(Checkpoint(base("llama")), "float32", "cpu").plain


def test_a_failing_edit_leaves_no_hook_and_no_trace(base):
    checkpoint = Checkpoint(base("llama"))
    engine = start_engine(checkpoint, "float32", "cpu")

    def score(adapter):
        return engine.within_memory(lambda: log_probs(engine, Updates(engine, [adapter]), [(sequences()[0], 1)]))[0]

    before, edit = score({}), random_adapter(checkpoint, 1)
    assert (score(edit) != before).any()
    with pytest.raises(RuntimeError):
        score({path: Factors(f.a[:, :5], f.b) for path, f in edit.items()})
    assert (score({}) == before).all()
    assert not any(module._forward_hooks for module in engine.model.modules())


def test_float16_is_refused_for_gemma_and_an_overflow_aborts(base, tmp_path):
    with pytest.raises(BadInput, match="overflows in float16"):
        locate(Base(model=str(base("gemma3")), dtype="float16"), tmp_path)
    checkpoint = Checkpoint(base("llama"))
    engine = start_engine(checkpoint, "float16", "cpu")
    huge = Updates(engine, [{path: Factors(f.a * 1e4, f.b * 1e4) for path, f in random_adapter(checkpoint, 1).items()}])
    with pytest.raises(InvalidRun, match="not finite"):
        engine.within_memory(lambda: log_probs(engine, huge, [(sequences()[0], 1)]))
    with pytest.raises(InvalidRun, match="not finite"):
        engine.within_memory(lambda: decode(engine, huge, [Request(sequences()[0], 3)]))


def test_samples_follow_the_models_distribution_and_depend_on_their_seed_alone(base):
    engine = start_engine(Checkpoint(base("llama")), "float32", "cpu")
    prompt, updates = sequences()[0], Updates(engine, [{}])

    def sample(seeds, budget):
        return engine.within_memory(lambda: decode(engine, updates, [Request(prompt, budget, [s]) for s in seeds], 0.4))

    expected = (tiny.plain_log_probs(tiny.plain(base("llama")), prompt)[-1] / 0.4).softmax(-1)
    share = np.mean([reply[0] == [int(expected.argmax())] for reply in sample(range(2000), 1)])
    assert share == pytest.approx(float(expected.max()), abs=0.035)
    assert sample([7], 6)[0] == sample([1, 7, 2], 6)[1] != sample([8], 6)[0]


def test_running_out_of_memory_restarts_the_work_in_smaller_batches(base):
    engine = start_engine(Checkpoint(base("llama")), "float32", "cpu")
    tried = []

    def work():
        tried.append(engine.chunk_tokens)
        return torch.empty(1 << 60 if len(tried) < 3 else 1, dtype=torch.uint8)

    engine.within_memory(work)
    assert tried == [512, 256, 128]


def test_a_prompt_beyond_the_context_or_the_vocabulary_is_refused(base):
    engine = start_engine(Checkpoint(base("gpt2")), "float32", "cpu")
    with pytest.raises(BadInput, match="needs 1029 positions, and the base has 1024"):
        decode(engine, Updates(engine, [{}]), [Request([5] * 1000, 30)])
    with pytest.raises(BadInput, match="between 0 and 399"):
        log_probs(engine, Updates(engine, [{}]), [([5, 400], 1)])


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=12), st.integers(1, 20))
def test_a_tree_has_one_node_for_each_distinct_prefix(texts, most):
    tree = Tree(texts)
    prefix = {
        node: tuple(text[: i + 1]) for text, path in zip(texts, tree.paths, strict=True) for i, node in enumerate(path)
    }
    assert len(set(prefix.values())) == len(prefix) == tree.size
    for node, tokens in prefix.items():
        assert [tree.token[j] for j in range(node + 1) if node < tree.end[j]] == list(tokens)
        assert list(tree.token[tree.seen_by(np.array([node]))]) == list(tokens)
    assert sorted(i for group in forests(texts, most) for i in group) == list(range(len(texts)))
