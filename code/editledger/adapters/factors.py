"""An update as a pair of factors, and arithmetic in weight space that never forms the product."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from editledger.models import exact
from editledger.models.stored import Array, to_bfloat16

_CLOSE_ENOUGH = 2e-5
"""Of a squared norm, so a tenth of the 1e-4 that the checker allows a norm."""


@dataclass(frozen=True)
class Factors:
    """dW = b @ a"""

    a: Array
    """[rank, in]"""
    b: Array
    """[out, rank]"""

    @property
    def rank(self) -> int:
        return len(self.a)

    @cached_property
    def norm(self) -> float:
        return math.sqrt(max(0.0, exact.total(_gram(self.a) * _gram(self.b.T))))

    def dot(self, other: "Factors") -> float:
        return exact.total(_gram(self.a, other.a) * _gram(self.b.T, other.b.T))

    def padded(self, rank: int) -> "Factors":
        if not (more := rank - self.rank):
            return self
        return Factors(np.pad(self.a, ((0, more), (0, 0))), np.pad(self.b, ((0, 0), (0, more))))

    def singular_values(self) -> Array:
        """For display: a decomposition differs between machines in its last digits."""
        left, right = (np.linalg.qr(m.astype(np.float64)).R for m in (self.b, self.a.T))
        return np.linalg.svdvals(left @ right.T)

    def rounded_to(self, norm: float) -> "Factors":
        """These factors in bfloat16, with this norm after the rounding."""
        a = to_bfloat16(self.a)
        gram = _gram(a)
        unit = exact.total(gram * _gram(self.b.T))
        if not norm or unit <= 0:
            return Factors(a, np.zeros(self.b.shape, np.float32))
        b = to_bfloat16(self.b * (norm / math.sqrt(unit)))
        # Rounding can miss by 1e-3. Step single entries of b to a neighbouring value until it does not.
        for _ in range(1000):
            missing = norm * norm - exact.total(gram * _gram(b.T))
            if abs(missing) <= _CLOSE_ENOUGH * norm * norm:
                break
            now, codes = b.astype(np.float64), b.view(np.uint32)
            neighbours = np.where(now == 0, codes, np.stack([codes + 0x10000, codes - 0x10000])).view(np.float32)
            step = neighbours.astype(np.float64) - now
            slope = 2 * exact.inner(np.asfortranarray(now), gram)  # numpy is slow along short rows
            left = np.abs(missing - step * (slope + step * gram.diagonal()))
            best = np.unravel_index(left.argmin(), left.shape)
            if left[best] >= abs(missing):
                break
            b[best[1:]] = neighbours[best]
        return Factors(a, b)


Adapter = dict[str, Factors]
"""By the matrix's path in the model."""


def _gram(x: Array, y: Array | None = None) -> Array:
    left = np.ascontiguousarray(x, np.float64)
    return exact.inner(left, left if y is None else np.ascontiguousarray(y, np.float64))


def one_rank(adapter: Adapter) -> Adapter:
    rank = max((factors.rank for factors in adapter.values()), default=0)
    return {path: factors.padded(rank) for path, factors in adapter.items()}


def zeros_like(adapter: Adapter) -> Adapter:
    return {path: Factors(np.zeros_like(f.a), np.zeros_like(f.b)) for path, f in adapter.items()}


def scaled(adapter: Adapter, gain: float) -> Adapter:
    return {path: Factors(f.a, f.b.astype(np.float32) * np.float32(gain)) for path, f in adapter.items()}


def stack(adapters: Iterable[Adapter]) -> Adapter:
    """The exact sum. Factors are joined, since adding them would bring cross terms."""
    parts: dict[str, list[Factors]] = {}
    for adapter in adapters:
        for path, factors in adapter.items():
            parts.setdefault(path, []).append(factors)
    return one_rank(
        {path: Factors(np.vstack([f.a for f in own]), np.hstack([f.b for f in own])) for path, own in parts.items()}
    )


def norm(adapter: Adapter) -> float:
    return math.sqrt(math.fsum(factors.norm * factors.norm for factors in adapter.values()))
