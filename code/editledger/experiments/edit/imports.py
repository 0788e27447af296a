"""A stage's outcomes from another harness, an arm at a time."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from editledger.errors import BadInput, suggest
from editledger.execution.imported import is_outage, outcome_rows, read_judged, require_same_documents
from editledger.experiments.batches import stage_due
from editledger.experiments.edit.evidence import Needed, guardrails_of
from editledger.experiments.edit.guardrails import as_stage
from editledger.experiments.edit.parts import EditRun
from editledger.experiments.edit.placebos import placebo_adapters
from editledger.experiments.edit.plan import plan_stage
from editledger.experiments.edit.run import judge, measure_guardrail
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.experiment import Experiment
from editledger.experiments.running import Running, begin, failures_recorded
from editledger.formats.outcomes import OutcomeFile
from editledger.record.events import Freeze, Import, Measurement, Placebos, Shard, Start
from editledger.record.files import Json, sha256_file
from editledger.record.log import Record
from editledger.record.runs import Judgement, Planned, guardrail_plan, open_run, plan_of, rows_of
from editledger.record.values import SourceFile
from editledger.schema.arms import Arm
from editledger.schema.stage import Stage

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
    guardrail: str | None
    """Whose tasks they are, if not the stage's."""


def import_arm(experiment: Experiment[EditEntry], delivery: Delivery) -> None:
    """The stage is judged once all its arms are in, from one batch."""
    experiment.require_frozen()
    sources = [SourceFile(name=path.name, sha256=sha256_file(path)) for path in delivery.paths]
    run = _imported_before(experiment, delivery, sources)
    if not run:
        settings = _settings(experiment, delivery)
        outcomes = read_judged(delivery.paths, settings, delivery.metric, delivery.filter)
        run, rows = _admit(experiment, outcomes, delivery, settings.samples)
        path, digest = run.store_rows("-".join(filter(None, [delivery.guardrail, delivery.arm])), rows)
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
            guardrail=delivery.guardrail,
        )
        run.record.append(event, {path: digest})
    if not run.ended:
        with failures_recorded([run]):
            _go_on(run)


def _go_on(run: EditRun) -> None:
    """Do here what the importer cannot: measure the guardrails that have prompts, and make the placebos."""
    outcome = judge(run)
    while isinstance(outcome, Needed) and _runs_here(run, outcome.guardrail):
        measure_guardrail(run, outcome)
        outcome = judge(run)
    if isinstance(outcome, Judgement):
        run.finish(outcome)
    elif outcome.placebos:
        placebo_adapters(run.experiment, [])


def _runs_here(run: EditRun, guardrail: str | None) -> bool:
    """One whose import has begun is left to that, since its arms must come from one place."""
    if not guardrail or run.record.frozen.guardrails[guardrail]["outside"]:
        return False
    return not any(event.guardrail == guardrail for event in run.record.of_run(Import, run.start))


def _settings(experiment: Experiment[EditEntry], delivery: Delivery) -> Stage:
    """How the outcomes are judged. Refuses a stage, guardrail or arm that the entry does not have now."""
    record, arm = experiment.record, delivery.arm
    stage = experiment.entry.stage_named(stage_due(experiment, delivery.stage))
    arms = [*stage.arms, *stage.placebo_arms]
    if delivery.guardrail:
        guardrails = guardrails_of(record, experiment.entry)
        if delivery.guardrail not in guardrails:
            raise BadInput(
                f"{experiment.name} has no guardrail {delivery.guardrail!r}. {suggest(delivery.guardrail, guardrails)}"
            )
        arms = list(map(Arm, record.frozen.guardrails[delivery.guardrail]["arms"]))
        start = open_run(record, stage.name)
        if start and any(event.guardrail == delivery.guardrail for event in record.of_run(Shard, start)):
            raise BadInput(f"The guardrail {delivery.guardrail!r} was measured here already, and cannot be replaced.")
        stage = as_stage(guardrails[delivery.guardrail], stage, "outside")
    if arm not in arms:
        raise BadInput(f"The {stage.name} of {experiment.name} has no arm {arm!r}. {suggest(arm, arms)}")
    if arm.role == "placebo" and not record.last(Placebos):
        raise BadInput(
            f"The placebos of {experiment.name} do not exist yet. They are made once the edit has beaten the "
            f"references, or by `editledger export {experiment.name} --arm {arm} --out DIR`."
        )
    return stage


def _imported_before(
    experiment: Experiment[EditEntry], delivery: Delivery, sources: list[SourceFile]
) -> EditRun | None:
    """Repeating an import does no harm, and replacing one is refused."""
    for earlier in experiment.record.all(Import):
        same_part = (earlier.guardrail, earlier.arm) == (delivery.guardrail, delivery.arm)
        if not same_part or (earlier.stage, earlier.batch) != (delivery.stage, delivery.batch):
            continue
        if (earlier.sources, earlier.metric, earlier.filter) != (sources, delivery.metric, delivery.filter):
            raise BadInput(
                f"The {earlier.arm} of batch {earlier.batch} is imported already, and cannot be replaced. {_AGAIN}"
            )
        return Running(experiment, experiment.record.by_hash(Start, earlier.run))
    return None


def _admit(
    experiment: Experiment[EditEntry], outcomes: OutcomeFile, delivery: Delivery, samples: int
) -> tuple[EditRun, list[Json]]:
    """Check the outcomes against the plan. Only then does a first import start the run."""
    record, stage = experiment.record, delivery.stage
    start = open_run(record, stage)
    if start and (start.source, start.batch) == ("imported", delivery.batch):
        earlier = rows_of(record, start, delivery.guardrail)
        return Running(experiment, start), _rows(record, outcomes, delivery, plan_of(record, start), earlier, samples)
    if start and record.of_run(Measurement, start):
        raise BadInput(
            f"The {stage} of {experiment.name} began as batch {start.batch} ({start.source}). "
            f"Arms from different batches are never compared. {_AGAIN}"
        )
    plan = plan_stage([experiment], stage)
    rows = _rows(record, outcomes, delivery, plan.tasks, [], samples)
    if start:
        Running(experiment, start).fail("It measured nothing, and gave way to an import.", invalid=True)
    plan = replace(plan, labels=[*plan.labels, "imported"])
    names = [experiment.name]
    return begin(experiment, stage, plan, batch=delivery.batch, entries=names, source="imported", replicate=False), rows


def _rows(
    record: Record, outcomes: OutcomeFile, delivery: Delivery, plan: list[Planned], earlier: list[Json], samples: int
) -> list[Json]:
    if delivery.guardrail:
        plan = guardrail_plan(record, delivery.guardrail)
    rows = outcome_rows(outcomes.rows, delivery.arm, [task.id for task in plan], _PLANNED)
    if is_outage(rows):
        raise BadInput(
            f"Every task of the {delivery.arm} is an error. That is an outage, and no finding: run that arm again."
        )
    require_same_documents([*earlier, *rows])
    _require_same_samples([*earlier, *rows], samples)
    return rows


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
