"""Some consecutive blocks during decoding, with the keys and values of every row that passes through them."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from editledger.engine.attention import Kernel, Scheduler, additive, scheduled_by
from editledger.engine.core import Engine
from editledger.engine.prefix_cache import PrefixCache, RowGrid
from editledger.engine.updates import Updates
from editledger.engine.walk import Cache
from editledger.models.stored import Array

_LEAST_WIDTH = 64


class Rings:
    """Each row has a slot, and rows that are still alike may have the same one, which then runs once.

    A slot has a ring in each layer: as long as the longest sequence, or in a sliding layer as its window. Place s of a
    ring holds the latest position after the prefix that equals s modulo the ring's length. Memory is reserved once, and
    touched only as far as it is used.
    """

    def __init__(self, updates: Updates, layers: range, prefix: PrefixCache, rings: Sequence[int], slots: int) -> None:
        self.layers = layers
        self._engine: Engine = updates.engine
        self._updates, self._prefix, self._rings, self._capacity = updates, prefix, rings, slots
        self.slot_of = np.empty(0, np.int64)
        """Each row's."""
        self._arms, self._prompts, self._lengths = np.empty((3, 0), np.int64)
        """Of each slot: its arm, its prompt's number, and its tokens after the prefix."""
        self._width = 0
        """The places of each slot in use that hold numbers. A mask would not hide others, which may be NaN."""
        self._cache: Cache = {}
        self._joining: dict[int, slice] = {}

    def __len__(self) -> int:
        return len(self._arms)

    def add(self, stands_for: Sequence[int], prompts: Array, lengths: Array) -> None:
        """Rows for these prompts, arm by arm. Each arm's rows take the slots of the arm that `stands_for` it."""
        in_use, place = np.unique(self.slot_of, return_inverse=True)
        self.slot_of = self._gather(in_use, tightly=True)[place]
        self._widen(int(np.append(self._lengths, lengths).max()))
        arms, count = sorted(set(stands_for)), len(prompts)
        firsts = {arm: len(self) + place * count for place, arm in enumerate(arms)}
        self._joining = {arm: slice(first, first + count) for arm, first in firsts.items()}
        self.slot_of = np.concatenate([self.slot_of, *(firsts[arm] + np.arange(count) for arm in stands_for)])
        self._arms = np.append(self._arms, np.repeat(arms, count))
        self._prompts = np.append(self._prompts, np.tile(prompts, len(arms)))
        self._lengths = np.append(self._lengths, np.tile(lengths, len(arms)))

    def hold(self, arms: Sequence[int], layer: int, both: Tensor) -> None:
        """The keys and values of the prompts that were added last, as [2, prompts, heads, places, size]."""
        if layer not in self._cache:
            self._cache[layer] = both.new_empty(2, self._capacity, both.shape[2], self._rings[layer], both.shape[4])
        for arm in self._joining.keys() & arms:
            slots = self._cache[layer][:, self._joining[arm]]
            slots[:, :, :, : both.shape[3]] = both
            slots[:, :, :, both.shape[3] : self._width] = 0

    def step(self, tokens: Array, arms: Array, entering: Tensor | None) -> Tensor:
        """Append a token to each row, and return their states after these blocks.

        Both states have a row for each row and then, where slots stand idle, some that mean nothing.
        """
        engine = self._engine
        _, leaders, branch_of = np.unique(self.slot_of << 32 | tokens, return_index=True, return_inverse=True)
        slots = self._gather(self.slot_of[leaders], tightly=engine.device.type == "cpu")
        self.slot_of = slots[branch_of]
        self._arms[slots] = arms[leaders]  # so that no two slots have the same arm and prompt
        row_of = np.zeros(len(self), np.int64)
        row_of[slots] = leaders
        lengths = np.zeros(len(self), np.int64)
        lengths[slots] = self._lengths[slots]
        self._widen(int(lengths.max()) + 1)

        hidden, calls = engine.block_calls(engine.tensor(tokens[row_of]), engine.tensor(lengths + len(self._prefix)))
        if entering is not None:
            hidden = entering[engine.tensor(row_of)][None]
        with engine.hooked(self._updates.of_rows(self._arms, self.layers)), scheduled_by(self._attention(lengths)):
            for layer in self.layers:
                hidden = engine.run_block(layer, hidden, calls[layer])
        self._lengths = lengths + 1
        return hidden[0, engine.tensor(np.resize(self.slot_of, max(len(self), len(tokens))))]

    def _attention(self, lengths: Array) -> Scheduler:
        engine, prefix, width = self._engine, self._prefix, self._width
        own_lengths = engine.tensor(lengths)
        grid = cache(partial(RowGrid, self._arms, self._prompts))

        @cache
        def view(window: int | None, ring: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
            """Each slot's number, its place in the ring, and its mask over the prefix and the ring."""
            own = torch.arange(min(ring, width), device=engine.device) <= own_lengths[:, None]
            visible = torch.cat([prefix.visible(window, own_lengths + len(prefix)), own], 1)
            mask = additive(visible, engine.dtype)[:, None, None]
            return torch.arange(len(lengths), device=device), (own_lengths % ring).to(device), mask.to(device)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
            stored = self._cache[engine.kv_source[layer]]
            slots, places, mask = view(engine.windows[layer], self._rings[layer], stored.device)
            if engine.owns_cache(layer):
                stored[0, slots, :, places] = k[0].transpose(0, 1)
                stored[1, slots, :, places] = v[0].transpose(0, 1)
            own = stored[:, : len(slots), :, :width]
            # The query heads of one key head stand in for a sequence of queries.
            queries = q[0].transpose(0, 1).to(stored.device).unflatten(1, (stored.shape[2], -1))
            if prefix:
                seen = prefix.attend(layer, grid(stored.shape[2], stored.device), queries, own, mask, kernel)
            else:
                seen = kernel(queries, own[0], own[1], mask)
            return seen.flatten(1, 2)[None].to(q.device)

        return attend

    def _widen(self, needed: int) -> None:
        if self._engine.device.type != "cpu":  # by doubling, so that a step's shapes seldom change
            needed = max(_LEAST_WIDTH, 1 << (needed - 1).bit_length())
        if needed > self._width:
            for stored in self._cache.values():
                stored[:, : len(self), :, self._width : needed] = 0
        self._width = needed

    def _gather(self, parents: Array, *, tightly: bool) -> Array:
        """A slot of its own for each of these, which begins as a copy of that parent. Few are moved.

        Unless `tightly`, slots stay idle until half of them are, so that a step's shapes seldom change.
        """
        _, firsts = np.unique(parents, return_index=True)
        if not tightly and len(firsts) == len(parents) and 2 * len(parents) > len(self):
            return parents
        slots = np.full(len(parents), -1)
        staying = firsts[parents[firsts] < len(parents)]
        slots[staying] = parents[staying]
        moving = slots < 0
        slots[moving] = np.setdiff1d(np.arange(len(parents)), slots)
        if moving.any():
            pairs = self._engine.tensor(np.stack([slots[moving], parents[moving]]))
            for stored in self._cache.values():
                new, old = pairs.to(stored.device)
                stored[:, new, :, : self._width] = stored[:, old, :, : self._width]
        source = parents[np.argsort(slots)]
        self._arms, self._prompts, self._lengths = self._arms[source], self._prompts[source], self._lengths[source]
        return slots
