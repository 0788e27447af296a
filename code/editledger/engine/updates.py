"""Every arm's low-rank update, added beside the frozen weights."""

from collections.abc import Collection, Container, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from editledger.adapters.factors import Adapter, stack
from editledger.engine.core import Engine, Hook
from editledger.models.architectures import layer_of
from editledger.models.kernels import Product, product_with
from editledger.models.stored import Array


class Updates:
    """Holds every arm's factors on the device, and makes the hooks that apply them.

    Each arm is the champion joined with its increment. Arms in `apart` share no block with the others.
    """

    def __init__(
        self,
        engine: Engine,
        increments: Sequence[Adapter],
        champion: Adapter | None = None,
        apart: Collection[int] = (),
    ) -> None:
        adapters = [stack([champion, increment]) for increment in increments] if champion else increments
        self.engine = engine
        self.arms = len(adapters)
        self.apart = apart
        self.fork = len(engine.blocks)
        """The first block in which the arms differ."""
        self._rank = max((f.rank for adapter in adapters for f in adapter.values()), default=0)
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}
        for path, example in {path: f for adapter in adapters for path, f in adapter.items()}.items():
            a = np.zeros((self.arms, self._rank, example.a.shape[1]), np.float32)
            b = np.zeros((self.arms, self._rank, example.b.shape[0]), np.float32)
            for arm, adapter in enumerate(adapters):
                if factors := adapter.get(path):
                    a[arm, : factors.rank], b[arm, : factors.rank] = factors.a, factors.b.T
            layer = layer_of(path)
            differ = (a != a[0]).any() or (b != b[0]).any()
            if layer is not None and differ:
                self.fork = min(self.fork, layer)
            with torch.inference_mode(False):  # or else no backward pass could use them
                self._factors[path] = engine.tensor(a), engine.tensor(b)

    def of_arm(self, arm: int) -> list[Hook]:
        return [
            (path, partial(_add, partial(linear, weight=a[arm]), b[arm], None))
            for path, (a, b) in self._factors.items()
        ]

    def of_rows(self, arms: Array, layers: Container[int | None] | None = None) -> list[Hook]:
        """One product serves all arms; each row keeps its own arm's columns. The head's layer is None."""
        own = self.engine.tensor(np.repeat(arms[:, None] == np.arange(self.arms), self._rank, 1)).float()[:, None]
        return [
            (path, partial(_add, keys, self._factors[path][1].flatten(0, 1), own))
            for path, (layer, keys) in self._all_keys.items()
            if layers is None or layer in layers
        ]

    @cached_property
    def _all_keys(self) -> dict[str, tuple[int | None, Product]]:
        return {path: (layer_of(path), product_with(a.flatten(0, 1))) for path, (a, _) in self._factors.items()}


def _add(keys: Product, b: Tensor, own: Tensor | None, x: Tensor, y: Tensor) -> Tensor:
    # As PEFT does: the update is computed and added in float32, and the sum is rounded.
    fired = keys(x.float())
    if own is not None:
        fired = fired.view(len(own), -1, len(b)) * own  # some blocks flatten their rows and tokens into one axis
    rows = y.float().flatten(0, -2)
    add = rows.addmm if y.requires_grad else rows.addmm_
    return add(fired.flatten(0, -2), b).view(y.shape).to(y.dtype)
