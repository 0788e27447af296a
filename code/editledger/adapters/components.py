"""Heads and neurons as columns of the writers that read them. Like the build, this is exact."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from editledger.adapters.factors import Adapter, Factors
from editledger.adapters.placebos import lot
from editledger.errors import BadInput
from editledger.models import exact
from editledger.models.checkpoint import Checkpoint
from editledger.models.stored import Array

_KINDS = ("attn", "mlp")
_WITH_HEADS = re.compile(r"\.(self_attn|attn|(self_)?attention|mixer)\.")
"""A recurrent or convolutional mixer stands where attention does, but has no such heads."""
_DRAWS_PER_SET = 20


class Component(NamedTuple):
    """A head of a layer's attention, a neuron of its MLP, or all of either."""

    kind: str
    layer: int
    number: int | None = None

    def __str__(self) -> str:
        if self.number is None:
            return f"{self.kind}.{self.layer}"
        return f"{'head' if self.kind == 'attn' else 'neuron'} {self.layer}.{self.number}"


def as_table(components: Sequence[Component]) -> Array:
    rows = [(_KINDS.index(kind), layer, -1 if number is None else number) for kind, layer, number in components]
    return np.array(rows, np.float32)


def from_table(table: Array) -> list[Component]:
    rows = table.astype(int).tolist()
    return [Component(_KINDS[kind], layer, None if number < 0 else number) for kind, layer, number in rows]


class Anatomy:
    """Which components a base has, and the update that doubles some of them."""

    def __init__(self, checkpoint: Checkpoint, heads: int) -> None:
        self._checkpoint, self._heads = checkpoint, heads
        self._weight = cache(lambda path: checkpoint.matrix(path).whole())

    def _count(self, kind: str, layer: int) -> int:
        """Of the heads or the neurons of a layer. It is 0 where there are none."""
        writers = self._checkpoint.architecture.every_writer
        path = next((writer.path for writer in writers if (writer.kind, writer.layer) == (kind, layer)), None)
        if not path:
            return 0
        width = self._checkpoint.matrix(path).shape[1]
        if kind == "mlp":
            return width
        return self._heads if self._heads and _WITH_HEADS.search(path) and width % self._heads == 0 else 0

    def require(self, component: Component) -> None:
        kind, layer, number = component
        architecture = self._checkpoint.architecture
        path = architecture.writer(layer, kind)
        parts = "heads" if kind == "attn" else "neurons"
        count = self._count(kind, layer)
        if not count:
            raise BadInput(f"Layer {layer} of this {architecture.model_type} base has no {parts}.")
        if number is not None and number >= count:
            raise BadInput(f"There is no {component}: layer {layer} has {parts} 0-{count - 1}.")
        if number is None and architecture.site(layer, kind) != path:
            raise BadInput(
                f"{component} cannot be scaled as a whole: in this base a norm or a mixture of experts follows its "
                f"matrix. Choose single {parts}."
            )

    def update(self, components: Sequence[Component]) -> Adapter:
        """dW is W in the components' columns and 0 elsewhere, so that a gain of -1 removes them."""
        columns: dict[str, set[int]] = {}
        for kind, layer, number in components:
            path = self._checkpoint.architecture.writer(layer, kind)
            width = self._checkpoint.matrix(path).shape[1]
            each = width // self._count(kind, layer)
            own = range(width) if number is None else range(number * each, (number + 1) * each)
            columns.setdefault(path, set()).update(own)
        paths = [path for path in self._checkpoint.block_weights if path in columns]
        return {path: _of_columns(self._weight(path), sorted(columns[path])) for path in paths}

    def others(self, chosen: Sequence[Component], seed: str, count: int) -> list[list[Component]]:
        """Up to `count` different sets like the chosen one, from layers as near to its own as can supply them."""
        found: dict[frozenset[Component], list[Component]] = {}
        for reach in range(self._checkpoint.layers):
            pools = self._pools(chosen, reach)
            if not all(pools.values()):
                continue
            for attempt in range(_DRAWS_PER_SET * count):
                drawn = _one_of_each(chosen, pools, f"{seed} {reach} {attempt}")
                if len(set(drawn)) == len(chosen):
                    found.setdefault(frozenset(drawn), drawn)
                if len(found) == count:
                    return list(found.values())
        return list(found.values())

    def _pools(self, chosen: Sequence[Component], reach: int) -> dict[Component, list[Component]]:
        """For each place, the components that may stand in. None of them overlaps a chosen one."""
        taken = set(chosen)
        touched = {(kind, layer) for kind, layer, _ in chosen}
        pools: dict[Component, list[Component]] = {}
        for place in dict.fromkeys(map(_place, chosen)):
            pools[place] = []
            for layer in range(max(0, place.layer - reach), place.layer + reach + 1):
                count = self._count(place.kind, layer)
                whole = Component(place.kind, layer)
                if place.number is None and count and (place.kind, layer) not in touched:
                    pools[place].append(whole)
                if place.number is not None and whole not in taken:
                    parts = (Component(place.kind, layer, number) for number in range(count))
                    pools[place] += [part for part in parts if part not in taken]
        return pools


def _place(component: Component) -> Component:
    """The same for all heads of a layer, and for all its neurons."""
    return component if component.number is None else component._replace(number=0)


def _one_of_each(chosen: Sequence[Component], pools: dict[Component, list[Component]], seed: str) -> list[Component]:
    """A stand-in for each chosen component, while any is left."""
    drawn: dict[Component, None] = {}
    for place, pool in pools.items():
        order, _ = exact.draw_signed_permutation(lot(seed, str(place)), len(pool))
        free = [pool[at] for at in order if pool[at] not in drawn]
        drawn |= dict.fromkeys(free[: sum(_place(component) == place for component in chosen)])
    return list(drawn)


def _of_columns(weight: Array, columns: list[int]) -> Factors:
    out, width = weight.shape
    if len(columns) > out:  # the other way of factoring it has the lower rank
        kept = np.zeros_like(weight)
        kept[:, columns] = weight[:, columns]
        return Factors(kept, np.eye(out, dtype=np.float32))
    picking = np.zeros((len(columns), width), np.float32)
    picking[range(len(columns)), columns] = 1
    return Factors(picking, np.ascontiguousarray(weight[:, columns]))
