"""What a rule can and cannot detect at a given noise, by the normal approximation."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from editledger.schema.stages import Stage
from editledger.verdicts.sequential import POWER, design
from editledger.verdicts.stage import screen_bars, variance_per_disagreement

ASSUMED_NOISE = 11 / 120
"""Seen between identical arms of a sampled coding agent."""


@dataclass(frozen=True)
class Power:
    stage: str
    tasks: int
    disagreement: float
    """The share of tasks on which two arms differ by chance."""
    source: str
    passes_useless: float
    detects_gain: float
    """In tasks, found 19 times in 20. For a confirmation this is against the references alone."""
    tasks_needed: int | None = None
    """To find the gain that was asked about as often."""


def stage_power(stage: Stage, tasks: int, disagreement: float, source: str, gain: float | None = None) -> Power:
    """`gain` is a share of the tasks."""
    variance = disagreement * variance_per_disagreement(stage.references)
    sure = NormalDist().inv_cdf(POWER)

    def bar(
        n: int,
    ) -> float:  # gains come in steps, so passing starts half a step below the first that counts
        step = 1 / stage.references
        return (math.ceil(screen_bars(stage, n)[0] / step) - 0.5) * step

    def detected(n: int) -> float:
        # A gain g adds about g to the variance, since each task that it wins is one more that differs.
        z, start = (sure, bar(n)) if stage.name == "screen" else (design(stage.alpha).drift, 0)
        return start + z * z / 2 + z * math.sqrt(z * z / 4 + start + n * variance)

    useless = stage.alpha
    if stage.name == "screen":
        useless = NormalDist().cdf(-bar(tasks) / math.sqrt(tasks * variance)) if variance else 0.0
    needed = None
    if gain:
        needed = 1
        while detected(needed) > gain * needed:
            needed = max(needed + 1, math.ceil(detected(needed) / gain))
    return Power(stage.name, tasks, disagreement, source, useless, detected(tasks), needed)
