"""Decoding for a base that cannot run as a tree: batches through the model's own forward pass and cache."""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from editledger.engine.core import Engine
from editledger.engine.updates import Updates
from editledger.models.stored import Array
from editledger.models.tokens import Ids, Request

_MOST_ROWS = 256
_KEYWORDS = "cache", "past_key_values", "cache_params"
_PADDING = -1


def companies(engine: Engine, requests: Sequence[Request]) -> list[list[int]]:
    """The numbers of the requests that may share a batch. Others would change each other's replies."""
    found: dict[Hashable, list[int]] = {}
    for number, request in enumerate(requests):
        found.setdefault(_company(engine, request), []).append(number)
    return list(found.values())


def _company(engine: Engine, request: Request) -> Hashable:
    first, last = len(request.prompt), len(request.prompt) + request.budget - 1
    switches = engine.past_switch(first) != engine.past_switch(last)
    if engine.plain and (switches or not engine.pads):
        return "length", first
    return "rotary table", engine.past_switch(first)


class PlainCache:
    """One left-padded batch at a time, which runs until its last row ends."""

    def __init__(self, engine: Engine, updates: Updates, prompts: Sequence[Ids], length: int) -> None:
        self.engine, self.updates = engine, updates
        self._accepted = inspect.signature(engine.model.forward).parameters
        self._keyword = next((name for name in _KEYWORDS if name in self._accepted), _KEYWORDS[0])
        at_once = max(map(len, prompts)) if engine.keeps_cache and not engine.rotary_switch else length
        rows = min(_MOST_ROWS, engine.spare_bytes() // self._row_bytes(at_once, length))
        self._capacity = max(1, rows // updates.arms)
        self._alive: list[int] = []

    def _row_bytes(self, at_once: int, length: int) -> int:
        """A row's cache, and what a pass over so many tokens at once needs beside it, counted in float32."""
        engine = self.engine
        hidden = engine.hidden_size
        cache = 2 * len(engine.blocks) * hidden * length * engine.dtype.itemsize
        activations = at_once * (8 * hidden + 4 * engine.widest)
        # Eager attention holds three copies of every head's scores. A fused one holds only the mask.
        scores = at_once * at_once * (2 + 3 * engine.heads if engine.attention == "eager" else 2)
        logits = engine.tokens.vocabulary * (4 if "logits_to_keep" in self._accepted else 4 + at_once)
        return cache + 4 * (activations + scores + logits)

    def room(self) -> int:
        """Prompts that may join now."""
        return 0 if self._alive else self._capacity

    def join(self, prompts: Sequence[Ids]) -> Tensor:
        """Start a batch with a row for each arm and prompt, and return their scores for the first new token."""
        width, arms = max(map(len, prompts)), self.updates.arms
        self._tokens = np.array([[_PADDING] * (width - len(prompt)) + prompt for prompt in prompts] * arms)
        self._arms = np.repeat(range(arms), len(prompts))
        self._alive = list(range(len(self._tokens)))
        self._cache: Any = None
        return self._forward()

    def step(self, tokens: Array) -> Tensor:
        """Append a token to each row that goes on, and return their next scores."""
        self._tokens = np.pad(self._tokens, ((0, 0), (0, 1)))
        self._tokens[self._alive, -1] = tokens
        return self._forward()

    def keep(self, rows: list[int]) -> None:
        """Only these rows go on, in this order."""
        self._alive = [self._alive[row] for row in rows]

    def _forward(self) -> Tensor:
        engine, real = self.engine, self._tokens != _PADDING
        longest = int(real[self._alive].sum(1).max())
        if longest - 1 == engine.rotary_switch:  # the keys so far were rotated by the table for short sequences
            self._cache = None
        new = slice(None) if self._cache is None else slice(-1, None)
        inputs: dict[str, Any] = {"use_cache": engine.keeps_cache}
        if self._cache is not None:
            inputs[self._keyword] = self._cache
        if "logits_to_keep" in self._accepted:
            inputs["logits_to_keep"] = 1
        if engine.pads:
            positions = np.clip(real.cumsum(1) - 1, 0, longest - 1)  # a row that has ended must not choose the table
            inputs["attention_mask"] = engine.tensor(real).long()
            inputs["position_ids"] = engine.tensor(positions[:, new])
        with engine.hooked(self.updates.of_rows(self._arms)):
            output = engine.model(input_ids=engine.tensor(self._tokens[:, new].clip(min=0)), **inputs)
        if engine.keeps_cache:
            self._cache = getattr(output, self._keyword)
        scores: Tensor = output.logits[self._alive, -1]
        return scores.to(engine.device, torch.float32)
