"""Which stage each entry runs next, which entries run it together, and what that would cost."""

from collections.abc import Sequence
from dataclasses import dataclass

from editledger.errors import BadInput, suggest
from editledger.formats.tasks import read_tasks
from editledger.record.events import Event
from editledger.record.files import Json, sha256_file
from editledger.record.workspace import Where
from editledger.verdicts.runs import plan_of
from editledger.verdicts.standing import open_run, results, standing
from editledger.workflow.bench import Bench
from editledger.workflow.experiment import Experiment
from editledger.workflow.planning import Plan, plan_again, plan_stage


@dataclass(frozen=True)
class Cost:
    """What a run would take. A confirmation may stop sooner."""

    entries: list[str]
    stage: str
    arms: int
    shards: int
    shards_done: int
    rows: int
    most_new_tokens: int
    tasks: list[str]
    """In the order in which they run."""


@dataclass(frozen=True)
class Batch:
    stage: str
    experiments: list[Experiment]
    replicate: bool

    def plan(self) -> Plan:
        first = self.experiments[0]
        if self.replicate:
            return plan_again(first, first.record.by_hash(results(first.record)[self.stage].data["run"]))
        return plan_stage(self.experiments, self.stage)

    def starts(self) -> list[Event]:
        """Those of its runs, if it has begun."""
        return [s for e in self.experiments if (s := open_run(e.record, self.stage, replicate=self.replicate))]


def dry_run(
    entries: str | Sequence[str], *, stage: str | None = None, replicate: bool = False, workspace: Where = "."
) -> list[Cost]:
    """What `run` would do. No model is loaded, and nothing is recorded."""
    bench, names = Bench(workspace), dict.fromkeys([entries] if isinstance(entries, str) else entries)
    return [_cost(batch) for batch in batches([Experiment(bench, name) for name in names], stage, replicate)]


def _cost(batch: Batch) -> Cost:
    first, starts = batch.experiments[0], batch.starts()
    tasks = plan_of(first.record, starts[0]) if starts else batch.plan().tasks
    arms = rows = tokens = 0
    if first.entry.edit:
        stage = first.entry.stage_named(batch.stage)
        arms = stage.references + sum(1 + (e.entry.stage_named(stage.name).controls or 0) for e in batch.experiments)
        rows = arms * stage.samples * len(tasks)
        if (read := read_tasks(first.material(stage.tasks)))[0].kind == "generation":
            budgets = {task.id: task.max_tokens for task in read}
            tokens = arms * stage.samples * sum(budgets.get(task.id) or stage.max_tokens for task in tasks)
    shards = len({task.shard for task in tasks})
    done = len(first.record.all("shard", run=starts[0].hash)) if starts else 0
    names = [experiment.name for experiment in batch.experiments]
    return Cost(names, batch.stage, arms, shards, done, rows, tokens, [task.id for task in tasks])


def stage_due(experiment: Experiment, wanted: str | None, replicate: bool = False) -> str:
    experiment.require_frozen()
    names: list[str] = [stage.name for stage in experiment.entry.stage] or ["assay"]
    finished, due = list(results(experiment.record)), standing(experiment.record).due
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


def batches(experiments: list[Experiment], wanted: str | None, replicate: bool) -> list[Batch]:
    """Assays run alone, an unfinished run goes on with its own batch, and all other edits form one."""
    found: dict[str, Batch] = {}
    for experiment in experiments if replicate else _with_work_left(experiments, wanted):
        name = stage_due(experiment, wanted, replicate)
        start = open_run(experiment.record, name, replicate=replicate)
        if start and start.data["source"] == "imported":
            raise BadInput(f"The {name} of {experiment.name} is being imported. Import its other arms.")
        key = start.data["batch"] if start else f"{experiment.name} alone" if name == "assay" or replicate else ""
        batch = found.setdefault(key, Batch(name, [], replicate))
        if batch.experiments and not start:
            _require_alike(batch.experiments[0], batch.stage, experiment, name)
        batch.experiments.append(experiment)
    return list(found.values())


def _with_work_left(experiments: list[Experiment], wanted: str | None) -> list[Experiment]:
    """Repeating a command leaves be those that are done, or that have ended their part of an unfinished batch."""
    standings = [standing(experiment.record) for experiment in experiments]
    latest = [start.data["batch"] if (start := e.record.last("start", replicate=False)) else None for e in experiments]
    unfinished = {batch for batch, own in zip(latest, standings, strict=True) if own.state == "running"}
    left = [
        experiment
        for experiment, own, batch in zip(experiments, standings, latest, strict=True)
        if own.state not in ("done", "champion") and wanted not in results(experiment.record)
        if own.state == "running" or batch not in unfinished
    ]
    return left or experiments


def _require_alike(first: Experiment, name: str, other: Experiment, other_name: str) -> None:
    def conditions(experiment: Experiment, name: str) -> Json:
        stage = experiment.entry.stage_named(name)
        own = stage.model_dump(exclude={"controls", "behaviours", "advance", "harm"})
        own |= {key: sha256_file(experiment.material(own[key])) for key in ("tasks", "protocol") if own[key]}
        own["scorer"] = experiment.source(stage.scorer) if ":" in stage.scorer else stage.scorer
        base = experiment.require_frozen().data["base"]["sha256"]
        return {
            "base": base,
            "dtype": experiment.entry.base.dtype,
            "champion": experiment.champions,
            "stage": own.pop("name"),
            **own,
        }

    ours, theirs = conditions(first, name), conditions(other, other_name)
    if differing := [key for key in ours if ours[key] != theirs[key]]:
        raise BadInput(
            f"{first.name} and {other.name} differ in their {differing[0]}, so they cannot share a batch. "
            "Run them apart."
        )
