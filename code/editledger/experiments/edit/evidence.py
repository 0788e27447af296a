"""What a rule is given, and how it asks for more."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from editledger.experiments.edit.schema import EditEntry
from editledger.record.events import Start
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.runs import Planned, plan_of, rows_of
from editledger.record.values import SequentialTest
from editledger.schema.arms import Arm, with_role
from editledger.schema.stage import Stage


class Scores:
    """Each arm's numbers on each task, with a task's samples averaged."""

    def __init__(self, rows: Iterable[Json], arms: Sequence[Arm]) -> None:
        self.arms = arms
        self.references = with_role("reference", arms)
        self.controls = with_role("control", arms)
        samples: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for row in rows:
            for column, value in (("solved", row["solved"]), *row.get("behaviours", {}).items()):
                samples[row["arm"], column][row["task"]].append(value)
        self._means = {key: {task: math.fsum(v) / len(v) for task, v in own.items()} for key, own in samples.items()}
        self.columns = sorted({column for _, column in samples} - {"solved"})

    def missing(self, tasks: Sequence[Planned]) -> list[str]:
        solved = {arm: self._means.get((arm, "solved"), {}) for arm in self.arms}
        return [f"{task.id} ({arm})" for task in tasks for arm in self.arms if task.id not in solved[arm]]

    def column(self, arm: str, name: str, tasks: Sequence[Planned]) -> list[float]:
        values = self._means.get((arm, name), {})
        return [values[task.id] for task in tasks if task.id in values]

    def solved(self, arms: Sequence[str], tasks: Sequence[Planned]) -> list[tuple[float, ...]]:
        return list(zip(*(self.column(arm, "solved", tasks) for arm in arms), strict=True))

    def lead(self, arm: str, others: Sequence[str], tasks: Sequence[Planned]) -> list[float]:
        """On each task, the arm minus the mean of the others."""
        return [own - fmean(rest) for own, *rest in self.solved([arm, *others], tasks)]


@dataclass(frozen=True)
class Evidence:
    """All that a run has observed so far, with the terms on which it is judged."""

    stage: Stage
    plan: Sequence[Planned]
    scores: Scores
    test: SequentialTest | None = None
    """A confirmation's bounds."""


@dataclass(frozen=True)
class Needed:
    """A rule cannot judge until these arms have met these tasks."""

    tasks: Sequence[Planned]
    arms: Sequence[Arm]


def evidence_of(record: Record, entry: EditEntry, start: Start) -> Evidence:
    stage = entry.stage_named(start.stage)
    return Evidence(stage, plan_of(record, start), Scores(rows_of(record, start), stage.arms), start.test)
