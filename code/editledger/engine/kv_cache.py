"""Where rows keep their keys and values while they are decoded."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from editledger.engine.attention import Kernel, additive, scheduled_by
from editledger.engine.core import Engine
from editledger.engine.prefix_cache import PrefixCache, RowGrid
from editledger.engine.score import forks, next_token
from editledger.engine.tree import Tree
from editledger.engine.updates import Updates
from editledger.engine.walk import Cache, Context, State, Walk
from editledger.models.tokens import Ids

_MOST_ROWS = 1024


class KvCache:
    """Allocated once, for what follows the prefix. A sliding layer's slot is a ring as long as its window."""

    def __init__(self, engine: Engine, updates: Updates, prompts: Sequence[Ids], length: int) -> None:
        self.engine, self.updates = engine, updates
        self.prefix = prefix = PrefixCache(engine, updates.arms, prompts)
        self.rings = [min(length - len(prefix), window or length) for window in engine.windows]
        self.capacity = max(1, min(len(prompts), _MOST_ROWS // updates.arms, self._fitting(length)))
        """In prompts, each with a row for every arm."""
        self.arms = self.prompts = self.lengths = engine.tensor(np.empty(0, np.int64))
        """Of each row. A length leaves out the prefix."""
        self._joined = 0
        self._cache: Cache = {}
        if prefix:
            for arm, state in enumerate(self._prefill(Walk(engine, Tree([prefix.tokens])))):
                prefix.hold(arm, state.cache)

    def _fitting(self, length: int) -> int:
        """How many prompts the spare memory holds."""
        engine, arms, shared = self.engine, self.updates.arms, len(self.prefix)

        def cached(positions: Sequence[int]) -> int:
            return sum(width * positions[layer] for layer, width in engine.kv_widths.items()) * engine.dtype.itemsize

        logits = 3 * 4 * engine.tokens.vocabulary
        # Weights over the prefix stand five times by row and, if each prompt has one row left, once for every arm.
        weights = (5 + arms) * 4 * engine.config.num_attention_heads * shared
        # While prompts join, the shared blocks and one arm hold their keys and values at full length.
        joining = 2 * cached([1] * len(engine.blocks))
        spare = engine.spare_bytes() - arms * cached(self.prefix.kept) - joining * shared
        return int(spare // (arms * (cached(self.rings) + logits + weights) + joining * (length - shared)))

    def room(self) -> int:
        """Prompts that may join now. They wait for company, since a prefill of a few is slow."""
        free = self.capacity - -(-len(self.arms) // self.updates.arms)
        return free if 4 * free >= self.capacity else 0

    def _prefill(self, walk: Walk, context: Callable[[int], Context | None] = lambda _: None) -> Iterator[State]:
        """Each arm's last state, with every layer's keys and values."""
        walk.context = context(0)
        for arm, state in enumerate(forks(walk, self.updates, keep=True)):
            walk.context = context(arm)
            yield walk.advance(state, len(self.engine.blocks), self.updates.of_arm(arm), keep=True)

    def join(self, prompts: Sequence[Ids]) -> Tensor:
        """Add rows, arm by arm, and return their scores for the first new token."""
        engine, updates, prefix = self.engine, self.updates, self.prefix
        tree = Tree(prompts)
        paths = [path[len(prefix) :] for path in tree.paths]
        lengths = np.array([len(path) for path in paths])
        nodes = np.stack([np.pad(path, (0, lengths.max() - len(path))) for path in paths])
        held = {}
        for ring in set(self.rings):  # place s of a ring holds the latest position that equals s modulo its length
            places = np.arange(min(ring, lengths.max()))
            latest = places + ring * np.maximum(0, (lengths[:, None] - 1 - places) // ring)
            held[ring] = engine.tensor(np.take_along_axis(nodes, latest, 1))

        walk, scores = Walk(engine, tree, np.arange(len(prefix), tree.size)), []
        numbers = engine.tensor(self._joined + np.arange(len(prompts)))
        self._joined += len(prompts)
        for arm, state in enumerate(self._prefill(walk, lambda arm: partial(prefix.context, arm, tree.size))):
            rows = slice(len(self.arms), len(self.arms) + len(prompts))
            for layer, stored in state.cache.items():
                if layer not in self._cache:
                    shape = 2, self.capacity * updates.arms, stored.shape[1], self.rings[layer], stored.shape[3]
                    self._cache[layer] = stored.new_zeros(shape)
                index = held[self.rings[layer]]
                gathered = stored.index_select(2, index.flatten()).unflatten(2, index.shape)
                self._cache[layer][:, rows, :, : index.shape[1]] = gathered.transpose(1, 2)
            last = torch.cat(state.hidden, 1)[0, [path[-1] - len(prefix) for path in paths]]
            scores.append(next_token(engine, last, updates, arm))
            self.arms = torch.cat([self.arms, engine.tensor([arm] * len(prompts))])
            self.prompts = torch.cat([self.prompts, numbers])
            self.lengths = torch.cat([self.lengths, engine.tensor(lengths)])
        return torch.cat(scores)

    def step(self, tokens: Tensor) -> Tensor:
        engine, prefix, longest = self.engine, self.prefix, int(self.lengths.max()) + 1
        rows, positions = torch.arange(len(tokens), device=engine.device), self.lengths + len(prefix)
        grid = RowGrid(self.arms, self.prompts) if prefix else None
        views = {}
        for window, ring in set(zip(engine.windows, self.rings, strict=True)):
            own = torch.arange(min(ring, longest), device=engine.device) <= self.lengths[:, None]
            visible = torch.cat([prefix.visible(window, positions), own], 1)
            views[window] = self.lengths % ring, additive(visible, engine.dtype)[:, None, None]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
            places, mask = views[engine.windows[layer]]
            stored = self._cache[engine.kv_source[layer]]
            if engine.kv_source[layer] == layer:
                stored[0, rows, :, places], stored[1, rows, :, places] = k[:, :, 0], v[:, :, 0]
            own = stored[:, : len(rows), :, :longest]
            # The query heads of one key head stand in for a sequence of queries.
            q = q[:, :, 0].unflatten(1, (stored.shape[2], -1))
            seen = prefix.attend(layer, grid, q, own, mask, kernel) if grid else kernel(q, own[0], own[1], mask)
            return seen.flatten(1, 2)[:, None]

        with engine.hooked(self.updates.of_rows(self.arms)), scheduled_by(attend):
            scores = engine.forward(tokens[:, None], positions[:, None])[:, 0]
        self.lengths = self.lengths + 1
        return scores

    def keep(self, rows: list[int]) -> None:
        """Only these rows go on, in this order. Those that keep their place are not copied."""
        if moved := [(new, old) for new, old in enumerate(rows) if new != old]:
            new, old = self.engine.tensor(moved).T
            for stored in self._cache.values():
                stored[:, new] = stored[:, old]
        self.arms, self.prompts, self.lengths = self.arms[rows], self.prompts[rows], self.lengths[rows]


class PlainCache:
    """A left-padded batch on the model's own cache. It runs until its last row ends."""

    def __init__(self, engine: Engine, updates: Updates, prompts: Sequence[Ids], length: int) -> None:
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
