"""A tree's attention in tiles of queries, each over its own ancestors, so that no mask is as large as the tree."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from editledger.engine.attention import Kernel, additive
from editledger.engine.core import Engine
from editledger.engine.tree import Tree
from editledger.models.stored import Array

Masks = dict[tuple[tuple[int, ...], bytes], Tensor]
"""By their shape and content. Along one path, most tiles have the same."""

_TILE = 256
"""The most queries that attend together. Their mask is this wide and as long as their path."""
_WHOLE_MASK = 512
"""A longer mask is held without its first columns, which hide nothing."""
_SHALLOW = 128
"""Up to this depth, the keys of all tiles fit in a CPU's cache at once."""


@dataclass(frozen=True)
class _View:
    """The nodes that some tiles of one size attend to, in one call."""

    seen: slice | Tensor
    """As many for each tile."""
    mask: Tensor
    """[tiles, queries, nodes]"""
    unmasked: int
    """How many of the first ones every query sees. The mask begins after them."""


class Tiles:
    """The queries of these sorted nodes. Every layer and arm reuses their masks."""

    def __init__(self, engine: Engine, tree: Tree, nodes: Array, masks: Masks) -> None:
        self._engine, self._tree, self._masks = engine, tree, masks
        self._calls = _calls(nodes, int(tree.depth[nodes].max()), engine.device.type == "cpu")
        self._views: dict[int | None, list[_View]] = {}
        """By window, one for each call."""

    def attend(self, q: Tensor, stored: Tensor, window: int | None, kernel: Kernel) -> Tensor:
        """From queries as [heads, nodes, size] and a layer's cache to [nodes, heads, size]."""
        if window not in self._views:
            self._views[window] = [self._view(tiles, window) for tiles in self._calls]
        # Each key head of each tile is one batch item, and its query heads see it unrepeated.
        grouped = q.to(stored.device).unflatten(0, (stored.shape[1], -1))
        parts = grouped.split([tiles.size for tiles in self._calls], 2)
        outputs = [_attend(own, stored, view, kernel) for own, view in zip(parts, self._views[window], strict=True)]
        return torch.cat(outputs).flatten(1, 2).to(q.device)

    def _view(self, tiles: Array, window: int | None) -> _View:
        """A window counts depth in the tree, not node numbers."""
        tree, engine = self._tree, self._engine
        each = [self._seen(nodes, window) for nodes in tiles]
        seen = np.stack([np.resize(own, max(map(len, each))) for own in each])  # the repeats are masked
        unmasked = 0
        if not window and len(tiles) == 1 and seen.size > _WHOLE_MASK:
            unmasked = int(((seen <= tiles.min()) & (tree.end[seen] > tiles.max())).sum())
        keys, queries = seen[:, None, unmasked:], tiles[:, :, None]
        visible = (keys <= queries) & (queries < tree.end[keys])
        visible &= np.arange(unmasked, seen.shape[1]) < np.array(list(map(len, each)))[:, None, None]
        if window:
            visible &= tree.depth[queries] - tree.depth[keys] < window
        content = visible.shape, np.packbits(visible).tobytes()
        if content not in self._masks:
            self._masks[content] = additive(engine.tensor(visible), engine.dtype)
        unbroken = len(tiles) == 1 and np.ptp(seen) < seen.size
        places = slice(seen.min(), seen.max() + 1) if unbroken else engine.tensor(seen.ravel())
        return _View(places, self._masks[content], unmasked)

    def _seen(self, nodes: Array, window: int | None) -> Array:
        seen, depth = self._tree.seen_by(nodes), self._tree.depth
        return seen[depth[seen] > depth[nodes].min() - window] if window else seen


def _calls(nodes: Array, depth: int, on_cpu: bool) -> list[Array]:
    """For each call of the kernel, its nodes as [tiles, queries].

    Most of a tile as wide as its paths is masked. A GPU minds that less than it minds more launches.
    """
    if on_cpu and depth <= _SHALLOW:
        tile = min(_TILE, max(16, depth // 4))
        whole, rest = np.split(nodes, [len(nodes) // tile * tile])
        return [tiles for tiles in (whole.reshape(-1, tile), rest[None]) if tiles.size]
    tile = min(_TILE, max(48, depth // 8)) if on_cpu else _TILE
    return [own[None] for own in np.array_split(nodes, -(-len(nodes) // tile))]


def _attend(queries: Tensor, stored: Tensor, view: _View, kernel: Kernel) -> Tensor:
    """From [key heads, query heads of each, nodes, size] to [nodes, key heads, query heads of each, size]."""
    if not isinstance(view.seen, slice):
        both = stored.index_select(2, view.seen.to(stored.device))
    elif torch.is_grad_enabled():  # the next chunk writes to the cache, and the backward pass needs it as it is
        both = stored[:, :, view.seen].clone()
    else:
        both = stored[:, :, view.seen]
    mask = view.mask.to(stored.device)
    if view.unmasked:
        mask = torch.nn.functional.pad(mask, (view.unmasked, 0))
    (heads, group), tiles = queries.shape[:2], len(mask)
    keys, values = both.view(2, heads * tiles, 1, -1, both.shape[3]).expand(-1, -1, group, -1, -1)
    masks = mask[None] if tiles == 1 else mask.repeat(heads, 1, 1)[:, None]
    by_tile = queries.unflatten(2, (tiles, -1)).transpose(1, 2)
    return kernel(by_tile.flatten(0, 1), keys, values, masks).view(by_tile.shape).permute(1, 3, 0, 2, 4).flatten(0, 1)
