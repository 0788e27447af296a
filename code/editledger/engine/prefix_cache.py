"""The opening that all of a shard's prompts share, such as a system prompt. Each arm holds it once for all its rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from editledger.engine.attention import Kernel
from editledger.engine.core import Engine
from editledger.engine.walk import Cache
from editledger.models.stored import Array
from editledger.models.tokens import Ids, shared_length

_SHORTEST = 16
"""A shorter one saves less than attending to it apart costs."""
_WORTH_A_BATCH = 64
"""Tokens that so many rows must share, beyond what all do, to be decoded apart from the others."""


def by_opening(prompts: Sequence[Ids], arms: int) -> list[list[int]]:
    """The prompts' numbers, in batches. Each long opening that enough rows share, and not all, gets its own."""
    end = shared_length(min(prompts, default=[]), max(prompts, default=[])) + _WORTH_A_BATCH
    groups: dict[tuple[int, ...], list[int]] = {}
    for number, prompt in enumerate(prompts):
        groups.setdefault(tuple(prompt[:end]) if len(prompt) > end else (), []).append(number)
    large = [own for key, own in groups.items() if key and len(own) > 1 and arms * len(own) >= _WORTH_A_BATCH]
    rest = sorted(set(range(len(prompts))).difference(*large))
    return [*large, rest] if rest else large


class PrefixCache:
    """Keys and values of the prompts' common prefix, for each arm. It is empty where there is none worth holding."""

    def __init__(self, engine: Engine, arms: int, prompts: Sequence[Ids]) -> None:
        self._engine, self._arms = engine, arms
        shared = min(shared_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
        self.tokens = prompts[0][:shared] if shared >= _SHORTEST and len(prompts) > 1 else []
        self.kept = [min(len(self), window or len(self)) for window in engine.windows]
        """By layer, how many of the prefix's last positions a later token can still see."""
        self._held: Cache = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def hold(self, arms: Sequence[int], layer: int, stored: Tensor) -> None:
        """Copy the positions that stay visible from a layer's keys and values for the whole prefix."""
        last = stored[:, :, len(self) - self.kept[layer] :]
        if layer not in self._held:
            self._held[layer] = last.new_empty(2, self._arms, *last.shape[1:])
        for arm in arms:
            self._held[layer][:, arm] = last

    def context(self, arm: int, nodes: int, layer: int) -> Tensor | None:
        """A layer's cache for a tree of so many nodes that begins with the prefix, whose part is filled in."""
        if layer not in self._held:
            return None
        before = len(self) - self.kept[layer]
        return torch.nn.functional.pad(self._held[layer][:, arm], (0, 0, before, nodes - len(self)))

    def visible(self, window: int | None, positions: Tensor) -> Tensor:
        """For each row's position, which of the prefix's kept positions it can see."""
        kept = torch.arange(len(self), device=positions.device)[-(window or 0) :]
        return positions[:, None] - kept < (window or torch.inf)

    def attend(self, layer: int, grid: "RowGrid", q: Tensor, own: Tensor, mask: Tensor, kernel: Kernel) -> Tensor:
        """One softmax over the prefix and the rows' `own` keys and values."""
        keys, values = self._held[self._engine.kv_source[layer]]
        products = torch.cat([grid.product(q, keys.mT), q @ own[0].mT], -1)
        on_prefix, on_own = kernel.weights(products, mask).tensor_split([keys.shape[2]], -1)
        return grid.product(on_prefix, values) + on_own @ own[1]


class RowGrid:
    """Lays rows out as a grid of arms by prompts, so that one batched product gives each row its own arm's prefix.

    A prompt has the same column in all arms, so equal arms get equal bits.
    """

    def __init__(self, arms: Array, prompts: Array, heads: int, device: torch.device) -> None:
        distinct, columns = np.unique(prompts, return_inverse=True)
        self._count = len(distinct)
        # One flat index copies whole runs of memory, where an index for each axis copies value by value.
        cells = (arms[:, None] * heads + np.arange(heads)) * self._count + columns[:, None]
        self._cells = torch.as_tensor(cells.ravel(), device=device)

    def product(self, rows: Tensor, by_arm: Tensor) -> Tensor:
        """Each of [rows, heads, queries, x] times its arm's matrix in [arms, heads, x, y]."""
        grid = rows.new_zeros(*by_arm.shape[:2], self._count, *rows.shape[2:])
        grid.flatten(0, 2).index_copy_(0, self._cells, rows.flatten(0, 1))
        product: Tensor = (grid.flatten(2, 3) @ by_arm).unflatten(2, grid.shape[2:4])
        return product.flatten(0, 2).index_select(0, self._cells).view(*rows.shape[:3], -1)
