"""The opening that all of a shard's prompts share, such as a system prompt. Each arm holds it once for all its rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from editledger.engine.attention import Kernel
from editledger.engine.core import Engine
from editledger.engine.walk import Cache
from editledger.models.tokens import Ids, shared_length

_SHORTEST = 64
"""A shorter one saves less than attending to it apart costs."""


class PrefixCache:
    def __init__(self, engine: Engine, arms: int, prompts: Sequence[Ids]) -> None:
        self._engine, self._arms = engine, arms
        shared = min(shared_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
        self.tokens = prompts[0][:shared] if shared >= _SHORTEST and len(prompts) > 1 else []
        self.kept = [min(len(self), window or len(self)) for window in engine.windows]
        """By layer, how many of its last positions a later one can still see."""
        self._held: Cache = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def hold(self, arm: int, cache: Cache) -> None:
        for layer, stored in cache.items():
            last = stored[:, :, len(self) - self.kept[layer] :]
            if layer not in self._held:
                self._held[layer] = last.new_empty(2, self._arms, *last.shape[1:])
            self._held[layer][:, arm] = last

    def context(self, arm: int, nodes: int, layer: int) -> Tensor | None:
        """As a layer's cache for a tree of so many nodes, whose first ones are the prefix's."""
        if layer not in self._held:
            return None
        before = len(self) - self.kept[layer]
        return torch.nn.functional.pad(self._held[layer][:, arm], (0, 0, before, nodes - len(self)))

    def visible(self, window: int | None, positions: Tensor) -> Tensor:
        """For each row's position, which of the kept ones it can see."""
        kept = torch.arange(len(self), device=positions.device)[-(window or 0) :]
        return positions[:, None] - kept < (window or torch.inf)

    def attend(self, layer: int, grid: "RowGrid", q: Tensor, own: Tensor, mask: Tensor, kernel: Kernel) -> Tensor:
        """One softmax over the prefix and the rows' `own` keys and values."""
        keys, values = self._held[self._engine.kv_source[layer]]
        weights = kernel.weights(torch.cat([grid.product(q, keys.mT), q @ own[0].mT], -1), mask)
        return grid.product(weights[..., : keys.shape[2]], values) + weights[..., keys.shape[2] :] @ own[1]


class RowGrid:
    """Rows as a grid of arms by prompts. A prompt has one column in all arms, so equal arms get equal bits."""

    def __init__(self, arms: Tensor, prompts: Tensor) -> None:
        distinct, self._columns = prompts.unique(return_inverse=True)
        self._arms, self._count = arms, len(distinct)

    def product(self, rows: Tensor, by_arm: Tensor) -> Tensor:
        """[rows, heads, queries, x], each by its own arm's of [arms, heads, x, y]."""
        grid = rows.new_zeros(*by_arm.shape[:2], self._count, *rows.shape[2:])
        grid[self._arms, :, self._columns] = rows
        product: Tensor = (grid.flatten(2, 3) @ by_arm).unflatten(2, grid.shape[2:4])
        return product[self._arms, :, self._columns]
