"""What a paired test can detect at a given noise, by the normal approximation."""

import math
from collections.abc import Callable

from editledger.statistics.paired import least_mean


def variance_per_disagreement(references: int) -> float:
    """Of a task's gain, for each unit of the share of tasks on which identical arms differ."""
    return (1 + 1 / references) / 2


def detectable_gain(tasks: int, variance: float, z: float, bar: float = 0) -> float:
    """The true gain that lies z standard errors above the bar.

    A gain g adds about g to the variance, since each task that it wins is one more that differs.
    """
    return bar + z * z / 2 + z * math.sqrt(z * z / 4 + bar + tasks * variance)


def tasks_needed(share: float, detectable: Callable[[int], float]) -> int:
    """The fewest tasks on which a gain of this share of them can be detected."""
    tasks = 1
    while detectable(tasks) > share * tasks:
        tasks = max(tasks + 1, math.ceil(detectable(tasks) / share))
    return tasks


def tasks_to_show(margin: float) -> int:
    """The fewest tasks of 0 and 1 on which an edit that loses none is shown to be within a margin."""
    tasks = max(2, math.floor(3 / margin))  # the bound is never nearer than 3 tasks
    while least_mean([0.0] * tasks, list(map(str, range(tasks))), 1) <= -margin:
        tasks += max(1, tasks // 100)
    return tasks
