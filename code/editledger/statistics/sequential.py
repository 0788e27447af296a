"""The design of a confirmation: ten equal looks, Pocock-type spending, and futility that does not bind."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import ndtr

LOOKS = 10
POWER = 0.95
_FAR = 9.0


@dataclass(frozen=True)
class Design:
    success: list[float]
    """For each look, the z at or above which the edit beats the references."""
    futility: list[float]
    drift: float
    """The expected z at the last look for which the power is 95%."""


class _Paths:
    """The running sum of a test that has not stopped, as probability masses on a grid."""

    def __init__(self, drift: float) -> None:
        self.step = drift / math.sqrt(LOOKS)
        self.sums: NDArray[np.float64] = np.zeros(1)
        self.mass: NDArray[np.float64] = np.ones(1)
        self.look = 1

    def below(self, z: float) -> float:
        return float(self.mass @ ndtr(z * math.sqrt(self.look) - self.sums - self.step))

    def bound(self, below: float) -> float:
        if self.below(_FAR) <= below:
            return _FAR
        return float(brentq(lambda z: self.below(z) - below, -_FAR, _FAR))

    def go_on(self, low: float, high: float) -> None:
        points, weights = np.polynomial.legendre.leggauss(80)
        half = (high - low) / 2 * math.sqrt(self.look)
        sums = high * math.sqrt(self.look) - half + half * points
        density = np.exp(-((sums[:, None] - self.sums - self.step) ** 2) / 2) / math.sqrt(2 * math.pi)
        self.sums, self.mass, self.look = sums, density @ self.mass * weights * half, self.look + 1


def _spending(rate: float) -> list[float]:
    return list(np.diff(rate * np.log1p((math.e - 1) * np.linspace(0, 1, LOOKS + 1))))


@cache
def design(alpha: float) -> Design:
    null, success = _Paths(0), []
    for spent in _spending(alpha):
        success.append(null.bound(null.mass.sum() - spent))
        null.go_on(-_FAR, success[-1])

    def futility(drift: float) -> list[float]:
        paths, bounds = _Paths(drift), []
        for spent, high in zip(_spending(1 - POWER), success, strict=True):
            bounds.append(paths.bound(spent))
            paths.go_on(min(bounds[-1], high), high)
        return bounds

    # The two bounds must meet at the last look.
    drift = float(brentq(lambda drift: futility(drift)[-1] - success[-1], 2, 8, xtol=1e-5))
    return Design([round(z, 4) for z in success], [round(z, 4) for z in (*futility(drift)[:-1], success[-1])], drift)
