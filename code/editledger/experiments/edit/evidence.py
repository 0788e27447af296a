"""What a rule is given, and how it asks for more."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from editledger.experiments.edit.schema import DRIFT, TEXT, EditEntry
from editledger.record.events import Placebos, Start, Unmeasured
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.runs import Planned, guardrail_plan, plan_of, rows_of
from editledger.record.values import SequentialTest
from editledger.schema.arms import Arm, with_role
from editledger.schema.stage import Guardrail, Stage

TEXT_MARGIN = 0.05


class Scores:
    """Each arm's numbers on each task, with a task's samples averaged."""

    def __init__(self, rows: Iterable[Json], arms: Sequence[Arm]) -> None:
        self.arms = arms
        self.references = with_role("reference", arms)
        self.controls = with_role("control", arms)
        self._met: dict[str, set[str]] = defaultdict(set)
        self._samples: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(dict)
        for row in rows:
            arm, task = row["arm"], row["task"]
            self._met[arm].add(task)
            if "solved" in row:
                self._samples[arm, "solved"].setdefault(task, []).append(row["solved"])
            for column, value in row.get("behaviours", {}).items():
                self._samples[arm, column].setdefault(task, []).append(value)
        self.columns = sorted({column for _, column in self._samples} - {"solved"})
        self._means = {
            key: {task: math.fsum(values) / len(values) for task, values in by_task.items()}
            for key, by_task in self._samples.items()
        }

    def missing(self, tasks: Sequence[Planned], arms: Sequence[Arm] | None = None) -> list[str]:
        return [f"{task.id} ({arm})" for task in tasks for arm in arms or self.arms if task.id not in self._met[arm]]

    def values(self, arm: str, name: str, tasks: Sequence[Planned]) -> list[float | None]:
        """One for each task: None where the arm has no such number."""
        means = self._means.get((arm, name), {})
        return [means.get(task.id) for task in tasks]

    def levels(self, arm: str, name: str, tasks: Sequence[Planned]) -> set[float]:
        """The values that single samples take."""
        samples = self._samples.get((arm, name), {})
        return {value for task in tasks for value in samples.get(task.id, ())}

    def column(self, arm: str, name: str, tasks: Sequence[Planned]) -> list[float]:
        return [value for value in self.values(arm, name, tasks) if value is not None]

    def solved(self, arms: Sequence[str], tasks: Sequence[Planned]) -> list[tuple[float, ...]]:
        return list(zip(*(self.column(arm, "solved", tasks) for arm in arms), strict=True))

    def lead(self, arm: str, others: Sequence[str], tasks: Sequence[Planned]) -> list[float]:
        """On each task, the arm minus the mean of the others."""
        return [own - fmean(rest) for own, *rest in self.solved([arm, *others], tasks)]


@dataclass(frozen=True)
class GuardrailEvidence:
    """What has been observed on one guardrail."""

    guardrail: Guardrail
    plan: Sequence[Planned]
    scores: Scores
    unmeasured: str | None = None
    """Why it could not be measured, if so."""


@dataclass(frozen=True)
class Evidence:
    """All that a run has observed so far, with the terms on which it is judged."""

    stage: Stage
    plan: Sequence[Planned]
    scores: Scores
    test: SequentialTest | None = None
    """A confirmation's bounds."""
    guardrails: Sequence[GuardrailEvidence] = ()
    doses: Mapping[str, float] = field(default_factory=dict)
    """Each arm's mean KL from the reference, once the placebos are made."""


@dataclass(frozen=True)
class Needed:
    """A rule cannot judge until these arms have met these tasks."""

    tasks: Sequence[Planned]
    arms: Sequence[Arm]
    guardrail: str | None = None
    """Whose tasks they are, if not the stage's."""

    @property
    def placebos(self) -> list[Arm]:
        return with_role("placebo", self.arms)


def built_in(name: str) -> Guardrail:
    return Guardrail(name=name, text="built in", metric="loss", better="lower", margin=TEXT_MARGIN)


def guardrails_of(record: Record, entry: EditEntry) -> dict[str, Guardrail]:
    """A frozen entry's, the built-in ones first. Rules 1 had none."""
    known = {TEXT: built_in(TEXT), DRIFT: built_in(DRIFT)} | {own.name: own for own in entry.guardrail}
    return {name: known[name] for name in record.frozen.guardrails}


def evidence_of(record: Record, entry: EditEntry, start: Start) -> Evidence:
    stage = entry.stage_named(start.stage)
    reasons = {event.guardrail: event.reason for event in record.of_run(Unmeasured, start)}
    guardrails = []
    for name, guardrail in guardrails_of(record, entry).items():
        scores = Scores(rows_of(record, start, name), list(map(Arm, record.frozen.guardrails[name]["arms"])))
        guardrails.append(GuardrailEvidence(guardrail, guardrail_plan(record, name), scores, reasons.get(name)))
    placebos = record.all(Placebos)
    return Evidence(
        stage=stage,
        plan=plan_of(record, start),
        scores=Scores(rows_of(record, start), stage.arms),
        test=start.test,
        guardrails=guardrails,
        doses=placebos[0].doses if placebos else {},
    )
