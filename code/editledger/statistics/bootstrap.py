"""The percentile bootstrap of a mean."""

from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from editledger.schema.measures import Measure

DRAWS = 10_000


def bootstrap(values: Sequence[float]) -> Measure:
    """The mean, with its 95% interval under seed 0."""
    means = np.asarray(values)[_resamples(len(values))].mean(1)
    low, high = np.percentile(means, [2.5, 97.5], method="linear")
    return Measure(fmean(values), float(low), float(high))


@lru_cache(2)
def _resamples(size: int) -> NDArray[np.uint64]:
    """Indices by Lemire's method. numpy keeps PCG64's raw stream the same, but not its samplers' draws."""
    bits = np.random.PCG64(0)
    wanted = DRAWS * size
    indices = np.empty(0, np.uint64)
    while len(indices) < wanted:
        words = bits.random_raw(wanted // 2 + 1).astype("<u8").view("<u4")
        products = words.astype(np.uint64) * np.uint64(size)
        unbiased = (products & 0xFFFFFFFF) >= 2**32 % size
        indices = np.concatenate([indices, products[unbiased] >> 32])
    return indices[:wanted].reshape(DRAWS, size)
