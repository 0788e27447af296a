"""Which stage each entry runs next, and which entries run it together."""

import secrets
from dataclasses import dataclass
from typing import Any

from editledger.errors import BadInput, suggest
from editledger.experiments.experiment import Experiment
from editledger.experiments.kind import Kind, Plan
from editledger.experiments.running import Running, begin, plan_again
from editledger.record.events import Restart, Start
from editledger.record.runs import open_run, results
from editledger.record.status import progress


@dataclass(frozen=True)
class Batch:
    """Entries that run one stage together, against the same references."""

    stage: str
    experiments: list[Experiment[Any]]
    replicate: bool

    @property
    def kind(self) -> Kind[Any]:
        return self.experiments[0].kind

    @property
    def names(self) -> list[str]:
        return [experiment.name for experiment in self.experiments]

    def admits(self, other: Experiment[Any]) -> bool:
        """Whether it would meet the same references on the same tasks."""
        ours = self.kind.conditions(self.experiments[0], self.stage)
        return ours is not None and other.kind is self.kind and self.kind.conditions(other, self.stage) == ours

    def plan(self) -> Plan:
        if not self.replicate:
            return self.kind.plan(self.experiments, self.stage)
        record = self.experiments[0].record
        return plan_again(record, record.by_hash(Start, results(record)[self.stage].run))

    def begun(self) -> list[Running[Any]]:
        starts = [open_run(experiment.record, self.stage, replicate=self.replicate) for experiment in self.experiments]
        return [Running(experiment, start) for experiment, start in zip(self.experiments, starts, strict=True) if start]

    def resume_or_begin(self, name: str | None = None) -> list[Running[Any]]:
        if any(run.start.source == "imported" for run in self.begun()):
            raise BadInput(f"The {self.stage} of {self.names[0]} is being imported. Import its other arms.")
        source = self.kind.source(self.experiments[0], self.stage)
        for run in self.begun():
            if _predates_scorers(run):
                run.fail("Version 0.1 began it, and marked replies otherwise. It starts again whole.", invalid=True)
        runs = self.begun()
        for run in runs:
            run.record.append(Restart(run=run.start.hash))
        if runs:
            return runs
        plan = self.plan()
        name = name or secrets.token_hex(4)
        return [
            begin(experiment, self.stage, plan, batch=name, entries=self.names, source=source, replicate=self.replicate)
            for experiment in self.experiments
        ]


def _predates_scorers(run: Running[Any]) -> bool:
    return run.start.header.format == 1 and bool(run.start.arms) and run.start.source != "harness"


def stage_due(experiment: Experiment[Any], wanted: str | None, replicate: bool = False) -> str:
    names = experiment.require_frozen().stages
    finished = list(results(experiment.record))
    due = progress(experiment.record).due
    if wanted and wanted not in names:
        raise BadInput(f"{experiment.name} has no stage {wanted!r}. {suggest(wanted, names)}")
    if replicate:
        if not finished or (wanted and wanted not in finished):
            raise BadInput(f"{experiment.name} has no finished {wanted or 'stage'} to replicate.")
        return wanted or finished[-1]
    if wanted in finished or not (wanted or due):
        raise BadInput(
            f"The {wanted or finished[-1]} of {experiment.name} is finished, and cannot be run again "
            "for a better draw. `run --replicate` records a repeat beside it."
        )
    if not due or wanted not in (None, due):
        raise BadInput(f"{experiment.name} has not advanced from its screen, so its {wanted} is not due.")
    return due


def batches(experiments: list[Experiment[Any]], wanted: str | None, replicate: bool) -> list[Batch]:
    """An unfinished run goes on with its own batch. All other entries that can share a batch form one."""
    found: dict[str, Batch] = {}
    for experiment in experiments if replicate else _with_work_left(experiments, wanted):
        stage = stage_due(experiment, wanted, replicate)
        start = open_run(experiment.record, stage, replicate=replicate)
        if start:
            key = f"batch {start.batch}"
        elif replicate or experiment.kind.conditions(experiment, stage) is None:
            key = f"entry {experiment.name}"
        else:
            key = f"kind {experiment.kind.name}"
        batch = found.setdefault(key, Batch(stage, [], replicate))
        if batch.experiments and not start:
            _require_alike(batch, experiment, stage)
        batch.experiments.append(experiment)
    return list(found.values())


def _with_work_left(experiments: list[Experiment[Any]], wanted: str | None) -> list[Experiment[Any]]:
    """Repeating a command leaves be those that are done, or that have ended their part of an unfinished batch."""
    states = {experiment.name: progress(experiment.record).state for experiment in experiments}
    unfinished = {_latest_batch(experiment) for experiment in experiments if states[experiment.name] == "running"}

    def has_work(experiment: Experiment[Any]) -> bool:
        state = states[experiment.name]
        if state in ("done", "champion") or wanted in results(experiment.record):
            return False
        return state == "running" or _latest_batch(experiment) not in unfinished

    return list(filter(has_work, experiments)) or experiments


def _latest_batch(experiment: Experiment[Any]) -> str | None:
    return next((start.batch for start in reversed(experiment.record.all(Start)) if not start.replicate), None)


def _require_alike(batch: Batch, other: Experiment[Any], stage: str) -> None:
    first = batch.experiments[0]
    ours = batch.kind.conditions(first, batch.stage) or {}
    theirs = batch.kind.conditions(other, stage) or {}
    differing = [key for key in ours if ours[key] != theirs[key]]
    if differing:
        raise BadInput(
            f"{first.name} and {other.name} differ in their {differing[0]}, so they cannot share a batch. "
            "Run them apart."
        )
