"""A tree's way through the blocks: a block at a time, so that only that block's keys and values are held."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from editledger.engine.attention import Kernel, scheduled_by
from editledger.engine.core import BlockCall, Engine, Enough, Hook
from editledger.engine.tiles import Masks, Tiles
from editledger.engine.tree import Tree
from editledger.errors import BadInput
from editledger.models.stored import Array

Cache = dict[int, Tensor]
"""By layer: keys and values as [2, heads, nodes, size]."""
Context = Callable[[int], Tensor | None]
"""For a layer, a new cache that holds the ancestors which a walk does not run."""
Sink = Callable[[int, Tensor], None]
"""Is shown each layer's cache once it is whole, and copies what it needs."""

_FEW = 0.75
"""Where no more than this share of the nodes is read, it pays to part them from the rest in the last block."""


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
        self._embeddings: list[Tensor] = []
        self._parted: dict[bytes, tuple[list[Tensor], list[_Chunk]]] = {}
        self._masks: Masks = {}

    def start(self) -> State:
        if not self._chunks:
            for embeddings, chunk in self._in_chunks(self.nodes, self._masks):
                self._embeddings.append(embeddings)
                self._chunks.append(chunk)
        return State(0, self._embeddings)

    def advance(
        self, state: State, stop: int, hooks: Sequence[Hook] = (), *, keep: bool = False, sink: Sink | None = None
    ) -> State:
        """Run the blocks before `stop`. With `keep`, the state holds every layer's keys and values."""
        hidden = list(state.hidden)
        for path, hook in hooks:  # the block that made this state does not run again, but its hooks do
            if path == self.engine.architecture.site(state.layer - 1, "block"):
                for i, chunk in enumerate(self._chunks):
                    self.current = chunk.nodes
                    hidden[i] = hook(hidden[i], hidden[i])
        return self._run(self._chunks, replace(state, hidden=hidden), stop, hooks, keep, sink)

    def finish(
        self,
        state: State,
        hooks: Sequence[Hook] = (),
        stop: int | None = None,
        *,
        at: Array | None = None,
        sink: Sink | None = None,
    ) -> Tensor:
        """The output of the last block run: a row for each of `nodes`, or for each of the nodes `at`.

        Other nodes than those may go no further than their last keys and values, and later hooks then miss them.
        """
        stop = stop or len(self.engine.blocks)
        read = self.nodes if at is None else np.unique(at)
        if len(read) > _FEW * len(self.nodes) or state.layer >= stop:
            read, state = self.nodes, self.advance(state, stop, hooks, sink=sink)
        else:
            state = self.advance(state, max(state.layer, *self.engine.kv_source[:stop]), hooks, sink=sink)
            rows, chunks = self._part(read)
            state = replace(state, hidden=[torch.cat(state.hidden, 1)])  # in two steps, to hold two copies at most
            state = replace(state, hidden=[state.hidden[0].index_select(1, own) for own in rows])
            state = self._run(chunks, state, stop, hooks, False, sink)
        final = torch.cat(state.hidden, 1)[0]
        return final if at is None else final.index_select(0, self.engine.tensor(np.searchsorted(read, at)))

    def _run(
        self, chunks: list["_Chunk"], state: State, stop: int, hooks: Sequence[Hook], keep: bool, sink: Sink | None
    ) -> State:
        hidden, cache = list(state.hidden), dict(state.cache)
        with self.engine.hooked(hooks):
            for layer in range(state.layer, stop):
                ancestors = self.context(layer) if self.context else None
                if ancestors is not None:
                    cache[layer] = ancestors
                for i, chunk in enumerate(chunks):
                    self.current = chunk.nodes
                    hidden[i] = chunk.run(layer, hidden[i], cache)
                if sink and layer in cache:
                    sink(layer, cache[layer])
                if not keep and layer not in self.engine.kv_source[layer + 1 :]:
                    cache.pop(layer, None)
        return State(stop, hidden, cache)

    def _part(self, read: Array) -> tuple[list[Tensor], list["_Chunk"]]:
        """New chunks, after their rows in the old. Unread nodes come first, since the others attend to them."""
        if (key := read.tobytes()) not in self._parted:
            unread = self._in_chunks(np.setdiff1d(self.nodes, read), None)
            chunks = [chunk for _, chunk in chain(unread, self._in_chunks(read, self._masks))]
            nodes = self.engine.tensor(self.nodes)
            self._parted[key] = [torch.searchsorted(nodes, chunk.nodes) for chunk in chunks], chunks
        return self._parted[key]

    def _in_chunks(self, nodes: Array, masks: Masks | None) -> Iterator[tuple[Tensor, "_Chunk"]]:
        """Each after its embeddings. Without `masks`, they do not attend."""
        engine, tree = self.engine, self.tree
        for own in np.array_split(nodes, -(-len(nodes) // engine.chunk_tokens)) if len(nodes) else ():
            embeddings, calls = engine.block_calls(engine.tensor(tree.token[own]), engine.tensor(tree.depth[own]))
            tiles = None if masks is None else Tiles(engine, tree, own, masks)
            yield embeddings, _Chunk(engine, tree.size, engine.tensor(own), calls, tiles)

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
class _Chunk:
    """Nodes that pass through a block together."""

    engine: Engine
    tree_size: int
    nodes: Tensor
    calls: list[BlockCall]
    tiles: Tiles | None
    """None if only their keys and values are wanted. They then leave a block as no rows."""

    def run(self, layer: int, hidden: Tensor, cache: Cache) -> Tensor:
        if self.tiles or self.engine.owns_cache(layer):
            with suppress(Enough), scheduled_by(partial(self._attend, cache)):
                return self.engine.run_block(layer, hidden, self.calls[layer])
        return hidden[:, :0]

    def _attend(self, cache: Cache, layer: int, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
        engine = self.engine
        if engine.owns_cache(layer):
            if layer not in cache:
                cache[layer] = k.new_empty(2, k.shape[1], self.tree_size, k.shape[3])
            nodes = self.nodes.to(k.device)
            cache[layer][0].index_copy_(1, nodes, k[0])
            cache[layer][1].index_copy_(1, nodes, v[0])
        if not self.tiles:
            raise Enough
        return self.tiles.attend(q[0], cache[engine.kv_source[layer]], engine.windows[layer], kernel)[None]


class PlainWalk(Walk):
    """The same results from padded batches of the model's own forward pass, always from the first block."""

    def start(self) -> State:
        return State()

    def advance(
        self, state: State, stop: int, hooks: Sequence[Hook] = (), *, keep: bool = False, sink: Sink | None = None
    ) -> State:
        return State()

    def finish(
        self,
        state: State,
        hooks: Sequence[Hook] = (),
        stop: int | None = None,
        *,
        at: Array | None = None,
        sink: Sink | None = None,
    ) -> Tensor:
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
        return found[last] if at is None else found[last][np.searchsorted(self.nodes, at)]


def _stop(_x: Tensor, _y: Tensor) -> Tensor:
    raise Enough


def walk(engine: Engine, tree: Tree, nodes: Array | None = None, context: Context | None = None) -> Walk:
    return (PlainWalk if engine.plain else Walk)(engine, tree, nodes, context)
