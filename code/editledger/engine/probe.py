"""Two short sequences through stock transformers, which every other way of running a base must reproduce."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from editledger.engine.core import Engine
from editledger.engine.plain_cache import PlainCache
from editledger.engine.tree import Tree
from editledger.engine.updates import Updates
from editledger.engine.walk import Walk
from editledger.models.devices import ran_out

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""Of a state's length."""
_SHARED = 6


class Probe:
    """Holds the stock model's states and logits. Making one teaches the engine how its blocks are called."""

    def __init__(self, engine: Engine) -> None:
        words = engine.tokens.encode(["The old road by the river ran down to a mill"])[0]
        words = ((engine.tokens.bos + words) * _SHARED)[:_SHARED]
        self._sequences = [words + words[1:4], words + words[:0:-1][:3]]
        self._tolerance = _TOLERANCE[engine.dtype]
        self._states: list[Tensor] = []
        ran: set[str] = set()

        def note_block(_module: Any, _args: Any, output: Any) -> None:
            engine.block_extras = None if isinstance(output, Tensor) else len(output) - 1
            self._states.append((output if isinstance(output, Tensor) else output[0]).to(engine.device, copy=True))

        matrices = [path for path in engine.architecture.matrices if path in engine.modules]
        with ExitStack() as hooks:
            for block in engine.blocks:
                hooks.enter_context(block.register_forward_hook(note_block))
            for path in matrices:
                hooks.enter_context(engine.modules[path].register_forward_hook(partial(_note_run, ran, path)))
            self._logits = engine.forward(engine.tensor(self._sequences))
        engine.bypassed = set(matrices) - ran

    def unusable(self, engine: Engine) -> str | None:
        """Why not even plain batches would be right."""
        shape = len(self._sequences), len(self._sequences[0])
        if len(self._states) != len(engine.blocks):
            return "its blocks do not each run once"
        if any(state.ndim != 3 or state.shape[:2] != shape for state in self._states):
            return "its blocks do not pass on one state for each token"
        if not self._logits.isfinite().all():
            return None  # a run will say so, with its remedy
        if _gap(*self._logits[:, :_SHARED]) > self._tolerance:
            return "its tokens see those that follow them"
        if _gap(engine.logits(self._states[-1].flatten(0, 1)), self._logits.flatten(0, 1)) > self._tolerance:
            return "its logits do not follow from its last block's output"
        return None

    def tree_disagreement(self, engine: Engine) -> str | None:
        """Each block starts from the stock model's own state, since a deep model can amplify mere rounding."""
        tree = Tree(self._sequences)
        _, rows = np.unique(np.concatenate(tree.paths), return_index=True)
        walk, gaps = Walk(engine, tree), []
        try:
            state = walk.start()
            for layer, states in enumerate(self._states):
                expected = states.flatten(0, 1)[rows]
                state = walk.advance(state, layer + 1)
                gaps.append(_gap(state.hidden[0][0], expected))
                state = replace(state, hidden=[expected[None].clone()])
            gaps.append(_gap(engine.logits(expected), self._logits.flatten(0, 1)[rows]))
        except Exception as error:  # the blocks are transformers', and were not written for this
            if ran_out(error):
                raise
            return f"its blocks cannot run as a tree ({type(error).__name__})"
        return None if max(gaps) <= self._tolerance else f"a tree's states were off by {max(gaps):.1e}"

    def choose_plain_ways(self, engine: Engine, *, fused: bool) -> None:
        """Keep each of fused attention, the model's own cache and padding only if it leaves the logits as they are."""
        if fused:
            engine.use_attention("sdpa")
            if self._decoding_gap(engine) > self._tolerance:
                engine.use_attention("eager")
        engine.keeps_cache = True
        unpadded = self._decoding_gap(engine)
        if unpadded > 10 * self._tolerance:  # the whole depth's rounding is in this, and a wrong cache is far off
            engine.keeps_cache = False
            unpadded = self._decoding_gap(engine)
        engine.pads = True
        engine.pads = self._decoding_gap(engine, ragged=True) <= max(self._tolerance, 3 * unpadded)

    def _decoding_gap(self, engine: Engine, *, ragged: bool = False) -> float:
        lengths = [_SHARED, 2 if ragged else _SHARED]
        prompts = [tokens[:length] for tokens, length in zip(self._sequences, lengths, strict=True)]
        try:
            cache = PlainCache(engine, Updates(engine, [{}]), prompts, len(self._sequences[0]))
            scores = [cache.join(prompts)]
            for step in range(2):
                column = [tokens[length + step] for tokens, length in zip(self._sequences, lengths, strict=True)]
                scores.append(cache.step(np.array(column)))
        except Exception as error:
            if ran_out(error):
                raise
            return torch.inf
        expected = [logits[length - 1 : length + 2] for logits, length in zip(self._logits, lengths, strict=True)]
        return max(map(_gap, torch.stack(scores, 1), expected))


def _note_run(ran: set[str], path: str, *_: Any) -> None:
    ran.add(path)


def _gap(ours: Tensor, theirs: Tensor) -> float:
    distances = (ours.float() - theirs.float()).norm(dim=1) / theirs.float().norm(dim=1).clamp(min=1e-30)
    return float(distances.mean().nan_to_num(1))
