"""Where rows keep their keys and values while they are decoded."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from editledger.engine.core import Engine
from editledger.engine.prefix_cache import PrefixCache
from editledger.engine.rings import Rings
from editledger.engine.score import forks
from editledger.engine.tree import Tree
from editledger.engine.updates import Updates
from editledger.engine.walk import State, Walk
from editledger.models.stored import Array
from editledger.models.tokens import Ids

_MOST_ROWS = 1024
_STATES = 4
"""Copies of the hidden states during a prefill: embeddings, the shared blocks' output, an arm's before and after."""


class KvCache:
    """Every row that is being decoded. Below their arms' fork, rows with the same tokens so far run as one."""

    def __init__(self, engine: Engine, updates: Updates, prompts: Sequence[Ids], length: int) -> None:
        self.engine, self.updates = engine, updates
        self.prefix = PrefixCache(engine, updates.arms, prompts)
        self.rings = [min(length - len(self.prefix), window or length) for window in engine.windows]
        fitting = self._fitting(max(map(len, prompts)))
        self.capacity = max(1, min(len(prompts), _MOST_ROWS // updates.arms, fitting))
        """In prompts, each with a row for every arm."""
        self._arms = np.empty(0, np.int64)
        """Each row's."""
        self._together = [arm for arm in range(updates.arms) if arm not in updates.apart]
        self._joined = 0
        shared, slots = _shared_blocks(updates), self.capacity * updates.arms
        self._trunk = Rings(updates, range(shared), self.prefix, self.rings, slots)
        self._branches = Rings(updates, range(shared, len(engine.blocks)), self.prefix, self.rings, slots)
        if self.prefix:
            self._prefill(Walk(engine, Tree([self.prefix.tokens])), self.prefix.hold, np.empty(0, np.int64))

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
        free = self.capacity - math.ceil(len(self._arms) / self.updates.arms)
        return free if 4 * free >= self.capacity else 0

    def _prefill(self, walk: Walk, hold: Callable[[Sequence[int], int, Tensor], None], ends: Array) -> list[Tensor]:
        """Each arm's last states at the nodes `ends`. `hold` is shown each layer's keys and values, with their arms."""
        updates, after_prefix = self.updates, walk.nodes[0] > 0

        def follow(arm: int) -> None:
            walk.context = partial(self.prefix.context, arm, walk.tree.size) if after_prefix else None

        def finish(arm: int, state: State) -> Tensor:
            follow(arm)
            return walk.finish(state, updates.of_arm(arm), at=ends, sink=partial(hold, [arm]))

        follow(0)
        return [finish(arm, state) for arm, state in enumerate(forks(walk, updates, partial(hold, self._together)))]

    def join(self, prompts: Sequence[Ids]) -> Tensor:
        """Add rows, arm by arm, and return their scores for the first new token."""
        engine, updates, shared = self.engine, self.updates, len(self.prefix)
        tree = Tree(prompts)
        paths = [path[shared:] for path in tree.paths]
        numbers, lengths = self._joined + np.arange(len(prompts)), np.array(list(map(len, paths)))
        self._joined += len(prompts)
        self._arms = np.append(self._arms, np.repeat(range(updates.arms), len(prompts)))
        first = min(self._together, default=0)
        self._trunk.add([arm if arm in updates.apart else first for arm in range(updates.arms)], numbers, lengths)
        self._branches.add(range(updates.arms), numbers, lengths)
        ring_nodes = {ring: engine.tensor(_ring_nodes(paths, ring)) for ring in set(self.rings)}

        def hold(arms: Sequence[int], layer: int, stored: Tensor) -> None:
            nodes = ring_nodes[self.rings[layer]].to(stored.device)
            gathered = stored.index_select(2, nodes.flatten()).unflatten(2, nodes.shape).transpose(1, 2)
            (self._trunk if layer in self._trunk.layers else self._branches).hold(arms, layer, gathered)

        walk = Walk(engine, tree, np.arange(shared, tree.size))
        ends = np.array([path[-1] for path in paths])
        return self._scores(torch.cat(self._prefill(walk, hold, ends)), self._arms[-len(prompts) * updates.arms :])

    def step(self, tokens: Array) -> Tensor:
        """Append a token to each row, and return their next scores."""
        hidden = self._trunk.step(tokens, self._arms, None) if self._trunk.layers else None
        return self._scores(self._branches.step(tokens, self._arms, hidden), self._arms)

    def _scores(self, hidden: Tensor, arms: Array) -> Tensor:
        with self.engine.hooked(self.updates.of_rows(np.resize(arms, len(hidden)), [None])):
            return self.engine.logits(hidden)[: len(arms)]

    def keep(self, rows: list[int]) -> None:
        """Only these rows go on, in this order."""
        self._arms = self._arms[rows]
        for rings in (self._trunk, self._branches):
            rings.slot_of = rings.slot_of[rows]


def _shared_blocks(updates: Updates) -> int:
    """How many of the first blocks treat all arms alike, and lend their keys to no later one."""
    engine = updates.engine
    if engine.device.type != "cpu":  # there a step costs by its launches, and rows that part would change its shapes
        return 0
    shared = updates.fork if updates.arms - len(updates.apart) > 1 else 0
    while (lowest := min([shared, *engine.kv_source[shared:]])) < shared:
        shared = lowest
    return shared


def _ring_nodes(paths: Sequence[Array], ring: int) -> Array:
    """For each path and place of a ring, the node that belongs there. Places past a path's end hold any node."""
    nodes = np.empty((len(paths), min(ring, max(map(len, paths)))), np.int64)
    for own, path in zip(nodes, paths, strict=True):
        own[:] = path[-1]
        latest = np.arange(max(0, len(path) - ring), len(path))
        own[latest % ring] = path[latest]
    return nodes
