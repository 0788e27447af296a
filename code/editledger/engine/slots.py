"""Where rows keep their keys and values while they are decoded."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from editledger.engine.attention import Kernel, additive, scheduled_by
from editledger.engine.core import Engine
from editledger.engine.score import next_token
from editledger.engine.tree import Tree
from editledger.engine.updates import Updates
from editledger.engine.walk import Cache, Walk
from editledger.models.tokens import Ids

_MOST_ROWS = 1024


class Slots:
    """Allocated once. A sliding layer's slot is a ring as long as its window."""

    def __init__(self, engine: Engine, updates: Updates, prompts: int, length: int) -> None:
        self.engine, self.updates = engine, updates
        self.rings = [min(length, window or length) for window in engine.windows]
        cached = sum(width * self.rings[layer] for layer, width in engine.kv_widths.items())
        row_bytes = cached * engine.dtype.itemsize + 12 * engine.vocabulary
        # While a prompt joins, the shared blocks and one arm hold its keys and values at full length.
        joining_bytes = 2 * sum(engine.kv_widths.values()) * length * engine.dtype.itemsize
        fitting = min(_MOST_ROWS // updates.arms, engine.spare_bytes() // (updates.arms * row_bytes + joining_bytes))
        self.capacity = max(1, min(prompts, fitting))
        """In prompts, each with a row for every arm."""
        self.arms = self.lengths = engine.tensor(np.empty(0, np.int64))
        self._cache: Cache = {}

    def room(self) -> int:
        """Prompts that may join now. They wait for company, since a prefill of a few is slow."""
        free = self.capacity - -(-len(self.arms) // self.updates.arms)
        return free if 4 * free >= self.capacity else 0

    def join(self, prompts: Sequence[Ids]) -> Tensor:
        """Add rows, arm by arm, and return their scores for the first new token."""
        engine, updates = self.engine, self.updates
        tree = Tree(prompts)
        walk = Walk(engine, tree)
        lengths = np.array([len(prompt) for prompt in prompts])
        nodes = np.stack([np.pad(path, (0, lengths.max() - len(path))) for path in tree.paths])
        held = {}
        for ring in set(self.rings):  # place s of a ring holds the latest position that equals s modulo its length
            places = np.arange(min(ring, lengths.max()))
            latest = places + ring * np.maximum(0, (lengths[:, None] - 1 - places) // ring)
            held[ring] = engine.tensor(np.take_along_axis(nodes, latest, 1))

        start = walk.start()
        trunk = walk.advance(start, updates.fork, updates.of_arm(0), keep=True)
        scores = []
        for arm in range(updates.arms):
            state = walk.advance(
                start if arm in updates.apart else trunk, len(engine.blocks), updates.of_arm(arm), keep=True
            )
            rows = slice(len(self.arms), len(self.arms) + len(prompts))
            for layer, stored in state.cache.items():
                if layer not in self._cache:
                    shape = (
                        2,
                        self.capacity * updates.arms,
                        stored.shape[1],
                        self.rings[layer],
                        stored.shape[3],
                    )
                    self._cache[layer] = stored.new_zeros(shape)
                index = held[self.rings[layer]]
                gathered = stored.index_select(2, index.flatten()).unflatten(2, index.shape)
                self._cache[layer][:, rows, :, : index.shape[1]] = gathered.transpose(1, 2)
            last = torch.cat(state.hidden, 1)[0, [path[-1] for path in tree.paths]]
            scores.append(next_token(engine, last, updates, arm))
            self.arms = torch.cat([self.arms, engine.tensor([arm] * len(prompts))])
            self.lengths = torch.cat([self.lengths, engine.tensor(lengths)])
        return torch.cat(scores)

    def step(self, tokens: Tensor) -> Tensor:
        engine, longest = self.engine, int(self.lengths.max()) + 1
        rows = torch.arange(len(tokens), device=engine.device)
        views = {}
        for ring in set(self.rings):
            visible = torch.arange(min(ring, longest), device=engine.device) <= self.lengths[:, None]
            views[ring] = self.lengths % ring, additive(visible, engine.dtype)[:, None, None]
        with engine.hooked(self.updates.of_rows(self.arms)), scheduled_by(partial(self._attend, rows, views)):
            scores = engine.forward(tokens[:, None], self.lengths[:, None])[:, 0]
        self.lengths = self.lengths + 1
        return scores

    def _attend(
        self,
        rows: Tensor,
        views: dict[int, tuple[Tensor, Tensor]],
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kernel: Kernel,
    ) -> Tensor:
        places, mask = views[self.rings[layer]]
        stored = self._cache[self.engine.kv_source[layer]]
        if self.engine.kv_source[layer] == layer:
            stored[0, rows, :, places], stored[1, rows, :, places] = k[:, :, 0], v[:, :, 0]
        keys, values = stored[:, : len(rows), :, : mask.shape[-1]]
        # The query heads of one key head stand in for a sequence of queries.
        return kernel(q[:, :, 0].unflatten(1, (stored.shape[2], -1)), keys, values, mask).flatten(1, 2)[:, None]

    def keep(self, rows: list[int]) -> None:
        """Only these rows go on, in this order. Those that keep their place are not copied."""
        if moved := [(new, old) for new, old in enumerate(rows) if new != old]:
            new, old = self.engine.tensor(moved).T
            for stored in self._cache.values():
                stored[:, new] = stored[:, old]
        self.arms, self.lengths = self.arms[rows], self.lengths[rows]


class PlainSlots:
    """A left-padded batch on the model's own cache. It runs until its last row ends."""

    def __init__(self, engine: Engine, updates: Updates, prompts: int, length: int) -> None:
        self.engine, self.updates = engine, updates
        row_bytes = 2 * len(engine.blocks) * engine.config.hidden_size * length * engine.dtype.itemsize
        self._capacity = max(1, min(256, engine.spare_bytes() // row_bytes) // updates.arms)
        self._keyword = "cache" if "cache" in inspect.signature(engine.model.forward).parameters else "past_key_values"
        self._alive: list[int] = []

    def room(self) -> int:
        return 0 if self._alive else self._capacity

    def join(self, prompts: Sequence[Ids]) -> Tensor:
        width, arms = max(map(len, prompts)), self.updates.arms
        padded = self.engine.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts] * arms)
        self._arms = self.engine.tensor(np.repeat(range(arms), len(prompts)))
        self._mask, self._alive = (padded >= 0).long(), list(range(len(padded)))
        self._cache: Any = None
        return self._forward(padded.clamp(min=0))

    def step(self, tokens: Tensor) -> Tensor:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        column = tokens.new_zeros(len(self._mask), 1)
        column[self._alive, 0] = tokens
        return self._forward(column)

    def keep(self, rows: list[int]) -> None:
        self._alive = [self._alive[row] for row in rows]

    def _forward(self, tokens: Tensor) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        with self.engine.hooked(self.updates.of_rows(self._arms)):
            output = self.engine.model(
                input_ids=tokens,
                attention_mask=self._mask,
                position_ids=positions,
                use_cache=True,
                logits_to_keep=1,
                **{self._keyword: self._cache},
            )
        self._cache = getattr(output, self._keyword)
        scores: Tensor = output.logits[self._alive, -1]
        return scores
