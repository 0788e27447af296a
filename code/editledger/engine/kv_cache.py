"""Where rows keep their keys and values while they are decoded."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from editledger.engine.attention import Kernel, additive, scheduled_by
from editledger.engine.core import Engine
from editledger.engine.prefix_cache import PrefixCache, RowGrid
from editledger.engine.score import forks, next_token
from editledger.engine.tree import Tree
from editledger.engine.updates import Updates
from editledger.engine.walk import Cache, State, Walk
from editledger.models.stored import Array
from editledger.models.tokens import Ids

_MOST_ROWS = 1024
_STATES = 4
"""Copies of the hidden states during a prefill: embeddings, the shared blocks' output, an arm's before and after."""


class KvCache:
    """Keys and values of every row that is being decoded, for the tokens after the shared prefix.

    It is allocated once. Each row has a ring in each layer: as long as the longest sequence, or in a sliding layer
    as its window. Place s of a ring holds the latest position that equals s modulo the ring's length.
    """

    def __init__(self, engine: Engine, updates: Updates, prompts: Sequence[Ids], length: int) -> None:
        self.engine, self.updates = engine, updates
        self.prefix = PrefixCache(engine, updates.arms, prompts)
        self.rings = [min(length - len(self.prefix), window or length) for window in engine.windows]
        fitting = self._fitting(max(map(len, prompts)))
        self.capacity = max(1, min(len(prompts), _MOST_ROWS // updates.arms, fitting))
        """In prompts, each with a row for every arm."""
        self.arms, self.prompts, self.lengths = np.empty((3, 0), np.int64)
        """Of each row: its arm, its prompt's number, and its tokens after the prefix."""
        self._joined = 0
        self._cache: Cache = {}
        if self.prefix:
            self._prefill(Walk(engine, Tree([self.prefix.tokens])), self.prefix.hold)

    def _fitting(self, longest_prompt: int) -> int:
        """How many prompts the spare memory holds."""
        engine, arms, shared = self.engine, self.updates.arms, len(self.prefix)

        def cached(positions: Sequence[int]) -> int:
            return sum(width * positions[layer] for layer, width in engine.kv_widths.items()) * engine.dtype.itemsize

        logits = 3 * 4 * engine.tokens.vocabulary
        # A row's attention weights over the prefix stand five times in float32, and once more in each arm's grid.
        weights = (5 + arms) * 4 * engine.heads * shared
        # A token that joins has its hidden states, and keys and values in one layer and in those that others read.
        lenders = {source for layer, source in enumerate(engine.kv_source) if source != layer}
        widths = (2 + 2 * len(lenders)) * max(engine.kv_widths.values()) + _STATES * engine.hidden_size
        joining = widths * engine.dtype.itemsize
        spare = engine.spare_bytes() - arms * cached(self.prefix.kept) - joining * shared
        each = arms * (cached(self.rings) + logits + weights) + joining * (longest_prompt - shared)
        return spare // each

    def room(self) -> int:
        """Prompts that may join now. They wait for company, since a prefill of a few is slow."""
        free = self.capacity - math.ceil(len(self.arms) / self.updates.arms)
        return free if 4 * free >= self.capacity else 0

    def _prefill(
        self, walk: Walk, hold: Callable[[Sequence[int], int, Tensor], None], ends: Sequence[int] = ()
    ) -> list[Tensor]:
        """Each arm's last states at the rows `ends`. `hold` is shown each layer's keys and values, with their arms."""
        updates, after_prefix = self.updates, walk.nodes[0] > 0

        def follow(arm: int) -> None:
            walk.context = partial(self.prefix.context, arm, walk.tree.size) if after_prefix else None

        def finish(arm: int, state: State) -> Tensor:
            follow(arm)
            last = walk.advance(state, len(self.engine.blocks), updates.of_arm(arm), sink=partial(hold, [arm]))
            return torch.cat(last.hidden, 1)[0, list(ends)]

        follow(0)
        together = [arm for arm in range(updates.arms) if arm not in updates.apart]
        return [finish(arm, state) for arm, state in enumerate(forks(walk, updates, partial(hold, together)))]

    def join(self, prompts: Sequence[Ids]) -> Tensor:
        """Add rows, arm by arm, and return their scores for the first new token."""
        engine, updates, shared = self.engine, self.updates, len(self.prefix)
        tree = Tree(prompts)
        paths = [path[shared:] for path in tree.paths]
        ring_nodes = {ring: engine.tensor(_ring_nodes(paths, ring)) for ring in set(self.rings)}

        def hold(arms: Sequence[int], layer: int, stored: Tensor) -> None:
            if layer not in self._cache:
                shape = 2, self.capacity * updates.arms, stored.shape[1], self.rings[layer], stored.shape[3]
                self._cache[layer] = stored.new_zeros(shape)
            nodes = ring_nodes[self.rings[layer]].to(stored.device)
            gathered = stored.index_select(2, nodes.flatten()).unflatten(2, nodes.shape).transpose(1, 2)
            for arm in arms:
                first = len(self.arms) + arm * len(prompts)
                self._cache[layer][:, first : first + len(prompts), :, : nodes.shape[1]] = gathered

        walk = Walk(engine, tree, np.arange(shared, tree.size))
        ends = [path[-1] - shared for path in paths]
        scores = [next_token(engine, last, updates, arm) for arm, last in enumerate(self._prefill(walk, hold, ends))]
        self.arms = np.append(self.arms, np.repeat(range(updates.arms), len(prompts)))
        self.prompts = np.append(self.prompts, np.tile(self._joined + np.arange(len(prompts)), updates.arms))
        self.lengths = np.append(self.lengths, [len(path) for path in paths] * updates.arms)
        self._joined += len(prompts)
        return torch.cat(scores)

    def step(self, tokens: Tensor) -> Tensor:
        """Append a token to each row, and return their next scores."""
        engine, prefix = self.engine, self.prefix
        longest = int(self.lengths.max()) + 1
        lengths = engine.tensor(self.lengths)
        positions = lengths + len(prefix)

        @cache
        def view(window: int | None, ring: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
            """Each row's number, its place in the ring, and its mask over the prefix and the ring."""
            own = torch.arange(min(ring, longest), device=engine.device) <= lengths[:, None]
            visible = torch.cat([prefix.visible(window, positions), own], 1)
            mask = additive(visible, engine.dtype)[:, None, None]
            return torch.arange(len(tokens), device=device), (lengths % ring).to(device), mask.to(device)

        grid = cache(partial(RowGrid, self.arms, self.prompts))

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
            stored = self._cache[engine.kv_source[layer]]
            rows, places, mask = view(engine.windows[layer], self.rings[layer], stored.device)
            if engine.owns_cache(layer):
                stored[0, rows, :, places] = k[:, :, 0]
                stored[1, rows, :, places] = v[:, :, 0]
            own = stored[:, : len(rows), :, :longest]
            # The query heads of one key head stand in for a sequence of queries.
            queries = q[:, :, 0].to(stored.device).unflatten(1, (stored.shape[2], -1))
            if prefix:
                seen = prefix.attend(layer, grid(stored.device), queries, own, mask, kernel)
            else:
                seen = kernel(queries, own[0], own[1], mask)
            return seen.flatten(1, 2)[:, None].to(q.device)

        with engine.hooked(self.updates.of_rows(engine.tensor(self.arms))), scheduled_by(attend):
            scores = engine.forward(tokens[:, None], positions[:, None])[:, 0]
        self.lengths = self.lengths + 1
        return scores

    def keep(self, rows: list[int]) -> None:
        """Only these rows go on, in this order. Those that keep their place are not copied."""
        moved = [(new, old) for new, old in enumerate(rows) if new != old]
        if moved:
            pairs = self.engine.tensor(moved).T
            for stored in self._cache.values():
                new, old = pairs.to(stored.device)
                stored[:, new] = stored[:, old]
        self.arms, self.prompts, self.lengths = self.arms[rows], self.prompts[rows], self.lengths[rows]


def _ring_nodes(paths: Sequence[Array], ring: int) -> Array:
    """For each path and place of a ring, the node that belongs there. Places past a path's end hold any node."""
    nodes = np.empty((len(paths), min(ring, max(map(len, paths)))), np.int64)
    for own, path in zip(nodes, paths, strict=True):
        own[:] = path[-1]
        latest = np.arange(max(0, len(path) - ring), len(path))
        own[latest % ring] = path[latest]
    return nodes
