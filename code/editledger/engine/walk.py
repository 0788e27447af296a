"""A tree's way through the blocks: a block at a time, so that only that block's keys and values are held."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from editledger.engine.attention import Kernel, additive, scheduled_by
from editledger.engine.core import Engine, Enough, Hook
from editledger.engine.tree import Tree
from editledger.errors import BadInput
from editledger.models.stored import Array

Cache = dict[int, Tensor]
"""By layer: keys and values as [2, heads, nodes, size]."""
Context = Callable[[int], Tensor | None]
"""For a layer, a new cache that holds the ancestors which a walk does not run."""
Sink = Callable[[int, Tensor], None]
"""Is shown each layer's cache once it is whole, and copies what it needs."""
Masks = dict[tuple[tuple[int, ...], bytes], Tensor]
"""By their shape and content. Along one path, most tiles have the same."""

_TILE = 256
"""The most queries that attend together. Their mask is this wide and as long as their path."""
_WHOLE_MASK = 512
"""A longer mask is held without its first columns, which hide nothing."""


@dataclass(frozen=True)
class State:
    """What enters a block. It is never changed, so any number of arms or patches can resume from it."""

    layer: int = 0
    hidden: list[Tensor] = field(default_factory=list)
    cache: Cache = field(default_factory=dict)


class Walk:
    """Runs `nodes` of a tree through the blocks, in chunks, and makes hooks that read or change chosen nodes."""

    def __init__(self, engine: Engine, tree: Tree, nodes: Array | None = None, context: Context | None = None) -> None:
        self.engine, self.tree = engine, tree
        self.nodes = np.arange(tree.size) if nodes is None else nodes
        self.context = context
        self.current = engine.tensor(self.nodes)
        """The node of each row now passing through a module, for hooks to find theirs."""
        self._chunks: list[_Chunk] = []

    def start(self) -> State:
        if not self._chunks and len(self.nodes):
            parts = np.array_split(self.nodes, -(-len(self.nodes) // self.engine.chunk_tokens))
            masks: Masks = {}
            self._chunks = [_Chunk(self.engine, self.tree, nodes, masks) for nodes in parts]
        return State(0, [chunk.embeddings for chunk in self._chunks])

    def advance(
        self, state: State, stop: int, hooks: Sequence[Hook] = (), *, keep: bool = False, sink: Sink | None = None
    ) -> State:
        """Run the blocks before `stop`. With `keep`, the state holds every layer's keys and values."""
        engine = self.engine
        hidden, cache = list(state.hidden), dict(state.cache)
        for path, hook in hooks:  # the block that made this state does not run again, but its hooks do
            if path == engine.architecture.site(state.layer - 1, "block"):
                for i, chunk in enumerate(self._chunks):
                    self.current = chunk.nodes
                    hidden[i] = hook(hidden[i], hidden[i])
        with engine.hooked(hooks):
            for layer in range(state.layer, stop):
                ancestors = self.context(layer) if self.context else None
                if ancestors is not None:
                    cache[layer] = ancestors
                for i, chunk in enumerate(self._chunks):
                    self.current = chunk.nodes
                    with scheduled_by(partial(chunk.attend, cache)):
                        hidden[i] = engine.run_block(layer, hidden[i], chunk.calls[layer])
                if sink and layer in cache:
                    sink(layer, cache[layer])
                if not keep and layer not in engine.kv_source[layer + 1 :]:
                    cache.pop(layer, None)
        return State(stop, hidden, cache)

    def finish(self, state: State, hooks: Sequence[Hook] = (), stop: int | None = None) -> Tensor:
        """The output of the last block run, a row for each of `nodes`."""
        return torch.cat(self.advance(state, stop or len(self.engine.blocks), hooks).hidden, 1)[0]

    def capture(self, paths: Sequence[str], nodes: Array, side: str = "output") -> tuple[list[Hook], dict[str, Tensor]]:
        """Hooks, and the dictionary that they fill with a row for each of these distinct nodes."""
        found: dict[str, Tensor] = {}
        slots = self._slots(nodes)

        @cache
        def among(current: Tensor) -> tuple[Tensor, Tensor]:
            """The wanted rows of a chunk, and their places in the result. Every module finds the same."""
            rows = (slots[current] >= 0).nonzero()[:, 0]
            return rows, slots[current[rows]]

        def hook(path: str, x: Tensor, y: Tensor) -> Tensor:
            values = (y if side == "output" else x).flatten(0, -2)
            if path not in found:
                found[path] = values.new_empty(len(nodes), values.shape[1])
            rows, places = among(self.current)
            found[path].index_copy_(0, places, values.index_select(0, rows))
            return y

        return [(path, partial(hook, path)) for path in paths], found

    def patch(self, path: str, nodes: Array, values: Tensor) -> Hook:
        slots = self._slots(nodes)

        def hook(_: Tensor, y: Tensor) -> Tensor:
            here = slots[self.current]
            return y.flatten(0, -2).index_put((here >= 0,), values[here[here >= 0]]).view(y.shape)

        return path, hook

    def add(self, path: str, nodes: Array, vectors: Tensor) -> Hook:
        """Add a vector to a module's output at each of these distinct nodes, differentiably."""
        slots = self._slots(nodes)

        def hook(_: Tensor, y: Tensor) -> Tensor:
            if vectors.shape[1] != y.shape[-1]:
                raise BadInput(f"{path} writes {y.shape[-1]} dimensions, and the vectors have {vectors.shape[1]}.")
            with_zero = torch.nn.functional.pad(
                vectors.to(y.device, torch.float32), (0, 0, 0, 1)
            )  # slot -1 adds nothing
            return (y.float() + with_zero[slots[self.current]].view(y.shape)).to(y.dtype)

        return path, hook

    def _slots(self, nodes: Array) -> Tensor:
        slots = np.full(self.tree.size + 1, -1)  # padding is node -1, which finds no slot
        slots[nodes] = np.arange(len(nodes))
        return self.engine.tensor(slots)


@dataclass(frozen=True)
class _View:
    """The nodes that a tile of queries attends to."""

    seen: slice | Tensor
    mask: Tensor
    unmasked: int
    """How many of the first ones every query sees. The mask begins after them."""


class _Chunk:
    """Nodes that pass through a block together. They attend in tiles, so that no mask is as large as the tree."""

    def __init__(self, engine: Engine, tree: Tree, nodes: Array, masks: Masks) -> None:
        self._engine, self._tree, self._masks = engine, tree, masks
        self.nodes = engine.tensor(nodes)
        self.embeddings, self.calls = engine.block_calls(
            engine.tensor(tree.token[nodes]), engine.tensor(tree.depth[nodes])
        )
        # Most of a tile as wide as its paths is masked. A GPU minds that less than it minds more launches.
        tile = min(_TILE, max(48, tree.depth[nodes].max() // 8)) if self.nodes.is_cpu else _TILE
        self._tiles = np.array_split(nodes, -(-len(nodes) // tile))
        self._views: dict[int | None, list[_View]] = {}
        """By window, one for each tile. Every layer and arm reuses them."""

    def attend(self, cache: Cache, layer: int, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
        if self._engine.owns_cache(layer):
            if layer not in cache:
                cache[layer] = k.new_empty(2, k.shape[1], self._tree.size, k.shape[3])
            nodes = self.nodes.to(k.device)
            cache[layer][0].index_copy_(1, nodes, k[0])
            cache[layer][1].index_copy_(1, nodes, v[0])
        stored = cache[self._engine.kv_source[layer]]
        window = self._engine.windows[layer]
        if window not in self._views:
            self._views[window] = [self._view(nodes, window) for nodes in self._tiles]
        # Each key head is one batch item and its query heads see it unrepeated.
        grouped = q[0].to(stored.device).unflatten(0, (stored.shape[1], -1))
        tiles = grouped.split([len(nodes) for nodes in self._tiles], 2)
        outputs = [
            _attend(queries, stored, view, kernel) for queries, view in zip(tiles, self._views[window], strict=True)
        ]
        return torch.cat(outputs).flatten(1, 2)[None].to(q.device)

    def _view(self, nodes: Array, window: int | None) -> _View:
        """A window counts depth in the tree, not node numbers."""
        tree, engine = self._tree, self._engine
        seen, unmasked = tree.seen_by(nodes), 0
        if window:
            seen = seen[tree.depth[seen] > tree.depth[nodes].min() - window]
        elif len(seen) > _WHOLE_MASK:
            unmasked = int(((seen <= nodes[0]) & (tree.end[seen] > nodes[-1])).sum())
        rest = seen[unmasked:]
        visible = (rest <= nodes[:, None]) & (nodes[:, None] < tree.end[rest])
        if window:
            visible &= tree.depth[nodes][:, None] - tree.depth[rest] < window
        content = visible.shape, np.packbits(visible).tobytes()
        if content not in self._masks:
            self._masks[content] = additive(engine.tensor(visible), engine.dtype)
        unbroken = seen[-1] - seen[0] < len(seen)
        return _View(slice(seen[0], seen[-1] + 1) if unbroken else engine.tensor(seen), self._masks[content], unmasked)


def _attend(queries: Tensor, stored: Tensor, view: _View, kernel: Kernel) -> Tensor:
    if not isinstance(view.seen, slice):
        both = stored.index_select(2, view.seen.to(stored.device))
    elif torch.is_grad_enabled():  # the next chunk writes to the cache, and the backward pass needs it as it is
        both = stored[:, :, view.seen].clone()
    else:
        both = stored[:, :, view.seen]
    mask = view.mask.to(stored.device)
    if view.unmasked:
        mask = torch.nn.functional.pad(mask, (view.unmasked, 0))
    keys, values = both[:, :, None].expand(-1, -1, queries.shape[1], -1, -1)
    return kernel(queries, keys, values, mask).permute(2, 0, 1, 3)


class PlainWalk(Walk):
    """The same results from padded batches of the model's own forward pass, always from the first block."""

    def start(self) -> State:
        return State()

    def advance(
        self, state: State, stop: int, hooks: Sequence[Hook] = (), *, keep: bool = False, sink: Sink | None = None
    ) -> State:
        return State()

    def finish(self, state: State, hooks: Sequence[Hook] = (), stop: int | None = None) -> Tensor:
        engine, tree = self.engine, self.tree
        last = engine.architecture.site((stop or len(engine.blocks)) - 1, "block")
        taps, found = self.capture([last], self.nodes)
        paths = sorted(tree.paths, key=len, reverse=True)
        with engine.hooked([*hooks, *taps, (last, _stop)]):
            while paths:
                rows = max(1, engine.chunk_tokens // len(paths[0]))
                table = engine.past_switch(len(paths[0]))
                batch = [path for path in paths[:rows] if engine.past_switch(len(path)) == table]
                paths = paths[len(batch) :]
                nodes = np.stack([np.pad(path, (0, len(batch[0]) - len(path)), constant_values=-1) for path in batch])
                self.current = engine.tensor(nodes.ravel())  # padding comes last, where causality hides it
                with suppress(Enough):
                    engine.forward(engine.tensor(tree.token[nodes]))
        return found[last]


def _stop(_x: Tensor, _y: Tensor) -> Tensor:
    raise Enough


def walk(engine: Engine, tree: Tree, nodes: Array | None = None, context: Context | None = None) -> Walk:
    return (PlainWalk if engine.plain else Walk)(engine, tree, nodes, context)
