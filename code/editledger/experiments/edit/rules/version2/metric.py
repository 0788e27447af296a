"""The one number by which each task is judged, turned so that more is better and free of its unit."""

import math
from collections.abc import Sequence
from functools import cached_property

from editledger.errors import CheckFailed
from editledger.experiments.edit.evidence import Scores
from editledger.experiments.edit.rules.version1 import groups_of
from editledger.formats.rows import column_name
from editledger.record.runs import Planned
from editledger.schema.arms import Arm
from editledger.schema.measures import Measure
from editledger.schema.stage import Behaviour, JudgedTasks, Stage
from editledger.statistics import paired


class Metric:
    """Some arms' values on some tasks. It reads no others, so later observations cannot change what it says."""

    def __init__(self, settings: JudgedTasks, scores: Scores, arms: Sequence[Arm], tasks: Sequence[Planned]) -> None:
        self.tasks = tasks
        self.sign = -1 if settings.better == "lower" else 1
        name = settings.metric or "solved"
        declared = settings.behaviours.get(name) if isinstance(settings, Stage) else None
        column = (declared and declared.column) or name
        if column != "solved" and column not in scores.columns:
            column = column_name(column)
        found = {arm: scores.values(arm, column, tasks) for arm in arms}
        levels = set().union(*(scores.levels(arm, column, tasks) for arm in arms))
        if not levels:
            raise CheckFailed(f"No outcome has a value for the metric {name!r}.")
        if declared and declared.aggregate == "count":
            found = {arm: [_counted(value, declared) for value in values] for arm, values in found.items()}
            levels = {0, 1}

        self.step = abs(sum(levels) or 1) if len(levels - {0}) <= 1 else None
        """Where every outcome is 0 or one other value, that value's size. Tasks are then simply won or lost."""
        # An errored task has no value. It stays in, as the worst that was seen.
        worst = min(self.sign * level for level in levels)
        self.values = {
            arm: [worst if value is None else self.sign * value for value in values] for arm, values in found.items()
        }

    @cached_property
    def groups(self) -> list[str]:
        return groups_of(self.tasks)

    def lead(self, arm: Arm, others: Sequence[Arm]) -> list[float]:
        """On each task, the arm minus the mean of the others."""
        rows = zip(self.values[arm], zip(*(self.values[other] for other in others), strict=True), strict=True)
        return [own - math.fsum(rest) / len(rest) for own, rest in rows]

    def size(self, differences: Sequence[float]) -> float:
        """Of a made-up task."""
        return self.step or max(map(abs, differences))

    def gain(self, arm: Arm, others: Sequence[Arm], z: float, among: Sequence[int] | None = None) -> Measure:
        """`among` picks tasks by their number."""
        differences, groups = self.lead(arm, others), self.groups
        if among is not None:
            differences, groups = [differences[i] for i in among], [groups[i] for i in among]
        return paired.scaled_gain(differences, groups, z, self.size(differences))

    def z(self, arm: Arm, others: Sequence[Arm]) -> float:
        differences = self.lead(arm, others)
        if not self.step:
            return paired.cautious_z(paired.group_sums(differences, self.groups))
        ranges = [max(row) - min(row) for row in zip(*(self.values[own] for own in (arm, *others)), strict=True)]
        # Rounded, so that a z which lies on a bound does so in every unit.
        return round(paired.z_score(differences, ranges, self.groups), 10)


def _counted(value: float | None, behaviour: Behaviour) -> float | None:
    return None if value is None else float(value > behaviour.over)
