"""Paired statistics over tasks. Sums are exactly rounded, so the order of rows cannot matter."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

from editledger.schema.measures import Measure

Z = 1.96
Z_AFTER_STOPPING = 2.56
"""Keeps 95% coverage at whichever of ten looks a test stops."""


def by_group(values: Sequence[float], groups: Sequence[str]) -> list[list[float]]:
    members: dict[str, list[float]] = {}
    for value, group in zip(values, groups, strict=True):
        members.setdefault(group, []).append(value)
    return list(members.values())


def squares(values: Iterable[float]) -> float:
    return math.fsum(value * value for value in values)


def gain(differences: Sequence[float], groups: Sequence[str], z: float = Z) -> Measure:
    """The sum of per-task differences. One made-up task each way keeps the interval honest when few differ."""
    n, total = len(differences), math.fsum(differences)
    spread = z * math.sqrt(squares(differences) + 2 - total**2 / (n + 2))
    members = by_group(differences, groups)
    if len(members) == 1 and n > 1:
        return Measure(total, -n, n)  # one group says nothing of the spread between groups
    if len(members) < n:
        from scipy.special import ndtr, stdtrit

        # A large group pulls the mean toward itself, and counts for fewer degrees of freedom than its tasks would.
        between = math.fsum((math.fsum(own) - len(own) * total / n) ** 2 / (1 - len(own) / n) for own in members)
        freedom = max(1, n * n / squares(map(len, members)) - 1)
        spread = max(spread, float(stdtrit(freedom, ndtr(z))) * math.sqrt(between))
    return Measure(total, max(-n, (total - spread) * n / (n + 2)), min(n, (total + spread) * n / (n + 2)))


def z_score(differences: Sequence[float], ranges: Sequence[float], groups: Sequence[str]) -> float:
    """`ranges` is each task's spread over edit and references. It floors the variance when few tasks differ."""
    variance = max(squares(map(math.fsum, by_group(differences, groups))), squares(ranges) / 2)
    return math.fsum(differences) / math.sqrt(variance) if variance else 0.0


def exact_p(lost: int, won: int) -> float:
    """McNemar's exact two-sided test."""
    n, ways, tail = lost + won, 1, 0
    for k in range(min(lost, won) + 1):
        tail += ways
        ways = ways * (n - k) // (k + 1)
    return min(1.0, 2 * tail / (1 << n))


def direction_p(edit: float, controls: Sequence[float]) -> float:
    """One-sided: could the edit be one more draw from its controls?"""
    from scipy.special import stdtr

    k, lead = len(controls), edit - fmean(controls)
    # Scores are whole tasks, so controls that tie show only that their spread is below the rounding's.
    spread = stdev(controls) or math.sqrt(1 / 12)
    return float(stdtr(k - 1, -lead / (spread * math.sqrt(1 + 1 / k))))


def scaled_gain(differences: Sequence[float], groups: Sequence[str], z: float, size: float) -> Measure:
    """`gain` in any unit: the made-up tasks have this size."""
    total = math.fsum(differences)
    if not size:
        return Measure(total, total, total)
    found = gain([difference / size for difference in differences], groups, z)
    return Measure(total, size * (found.low or 0), size * (found.high or 0))


def group_sums(differences: Sequence[float], groups: Sequence[str]) -> list[float]:
    return [math.fsum(own) for own in by_group(differences, groups)]


def z_bar(sums: Sequence[float], z: float) -> float:
    """The size of gain at which `cautious_z` reaches z."""
    largest = max(map(abs, sums))
    return largest + z * math.sqrt(squares(sums) + largest**2)


def cautious_z(sums: Sequence[float]) -> float:
    """z with one made-up task against the lead, as large as the largest seen. Skewed differences fool the plain z."""
    total = math.fsum(sums)
    largest = max(map(abs, sums))
    if abs(total) <= largest:
        return 0.0
    return (total - math.copysign(largest, total)) / math.sqrt(squares(sums) + largest**2)


def least_mean(differences: Sequence[float], groups: Sequence[str], size: float, alpha: float = 0.05) -> float:
    """A one-sided lower bound on the mean difference, with room for a loss of this size that was not seen."""
    from scipy.special import stdtrit

    count = len(differences)
    mean = math.fsum(differences) / count
    members = by_group(differences, groups)
    between = squares(math.fsum(own) - len(own) * mean for own in members)
    variance = between * len(members) / max(1, len(members) - 1)
    spread = float(stdtrit(max(1, len(members) - 1), 1 - alpha)) * math.sqrt(variance + 2 * size**2)
    return mean - (size + spread) / count
