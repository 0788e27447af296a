"""A stage's outcomes from another harness, an arm at a time."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from editledger.errors import BadInput, suggest
from editledger.execution.imported import outcome_rows, require_same_documents
from editledger.experiments.batches import stage_due
from editledger.experiments.edit.plan import plan_stage
from editledger.experiments.edit.run import EditRun, judge
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.experiment import Experiment
from editledger.experiments.running import Running, begin
from editledger.formats.outcomes import OutcomeFile, read_outcomes
from editledger.record.events import Freeze, Import, Start
from editledger.record.files import Json, sha256_file
from editledger.record.runs import Judgement, observations, open_run, plan_of, rows_of
from editledger.record.values import SourceFile
from editledger.schema.arms import Arm

_AGAIN = "To begin again, withdraw the entry and copy it with `editledger new NAME --from ENTRY`."
_PLANNED = "the tasks that `run --dry-run --json` lists"


@dataclass(frozen=True)
class Delivery:
    """One arm's outcome files, and what their owner says of them."""

    paths: list[Path]
    stage: str
    batch: str
    arm: Arm
    retrospective: bool
    metric: str | None
    filter: str | None


def import_arm(experiment: Experiment[EditEntry], delivery: Delivery) -> None:
    """The stage is judged once all its arms are in, from one batch."""
    experiment.require_frozen()
    outcomes = read_outcomes(delivery.paths, metric=delivery.metric, filter=delivery.filter)
    sources = [SourceFile(name=path.name, sha256=sha256_file(path)) for path in delivery.paths]
    run = _imported_before(experiment, delivery, sources)
    if not run:
        run, rows = _admit(experiment, outcomes, delivery)
        path, digest = run.store_rows(delivery.arm, rows)
        event = Import(
            run=run.start.hash,
            rows=path,
            stage=delivery.stage,
            batch=delivery.batch,
            arm=delivery.arm,
            format=outcomes.format,
            retrospective=delivery.retrospective or _predate(outcomes, delivery.paths, experiment.record.frozen),
            sources=sources,
            metric=delivery.metric,
            filter=delivery.filter,
        )
        run.record.append(event, {path: digest})
    if not run.ended:
        outcome = judge(run)
        if isinstance(outcome, Judgement):
            run.finish(outcome)


def _imported_before(
    experiment: Experiment[EditEntry], delivery: Delivery, sources: list[SourceFile]
) -> EditRun | None:
    """Repeating an import does no harm, and replacing one is refused."""
    for earlier in experiment.record.all(Import):
        if (earlier.stage, earlier.batch, earlier.arm) != (delivery.stage, delivery.batch, delivery.arm):
            continue
        if (earlier.sources, earlier.metric, earlier.filter) != (sources, delivery.metric, delivery.filter):
            raise BadInput(
                f"The {earlier.arm} of batch {earlier.batch} is imported already, and cannot be replaced. {_AGAIN}"
            )
        return Running(experiment, experiment.record.by_hash(Start, earlier.run))
    return None


def _admit(experiment: Experiment[EditEntry], outcomes: OutcomeFile, delivery: Delivery) -> tuple[EditRun, list[Json]]:
    """Check the outcomes against the plan. Only then does a first import start the run."""
    record, arm = experiment.record, delivery.arm
    stage = experiment.entry.stage_named(stage_due(experiment, delivery.stage))
    if arm not in stage.arms:
        raise BadInput(f"The {stage.name} of {experiment.name} has no arm {arm!r}. {suggest(arm, stage.arms)}")
    start = open_run(record, stage.name)
    if start and (start.source, start.batch) == ("imported", delivery.batch):
        rows = outcome_rows(outcomes.rows, arm, [task.id for task in plan_of(record, start)], _PLANNED)
        every = [*rows_of(record, start), *rows]
        require_same_documents(every)
        _require_same_samples(every, stage.samples)
        return Running(experiment, start), rows
    if start and observations(record, start):
        raise BadInput(
            f"The {stage.name} of {experiment.name} began as batch {start.batch} ({start.source}). "
            f"Arms from different batches are never compared. {_AGAIN}"
        )
    plan = plan_stage([experiment], stage.name)
    rows = outcome_rows(outcomes.rows, arm, [task.id for task in plan.tasks], _PLANNED)
    _require_same_samples(rows, stage.samples)
    if start:
        Running(experiment, start).fail("It measured nothing, and gave way to an import.", invalid=True)
    plan = replace(plan, labels=[*plan.labels, "imported"])
    run = begin(
        experiment,
        stage.name,
        plan,
        batch=delivery.batch,
        entries=[experiment.name],
        source="imported",
        replicate=False,
    )
    return run, rows


def _require_same_samples(rows: list[Json], frozen: int) -> None:
    """Otherwise an arm could be given only its best samples."""
    wanted: dict[str, int] = {}
    for (task, arm), count in Counter((row["task"], row["arm"]) for row in rows).items():
        if count != wanted.setdefault(task, frozen if frozen > 1 else count):
            raise BadInput(f"Task {task} has {count} samples in the {arm}, where every arm needs {wanted[task]}.")


def _predate(outcomes: OutcomeFile, paths: list[Path], freeze: Freeze) -> bool:
    times = [datetime.fromtimestamp(path.stat().st_mtime, UTC) for path in paths]
    made = min([*times, outcomes.created or times[0]])
    slack = 0.02 if made.microsecond else 1.0  # file times lag by a clock tick, and logs round down to the second
    return (datetime.fromisoformat(freeze.time) - made).total_seconds() > slack
