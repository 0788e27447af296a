"""import: a stage's outcomes from another harness, an arm at a time."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from editledger.errors import BadInput, suggest
from editledger.execution.imported import outcome_rows, require_same_documents
from editledger.formats.outcomes import OutcomeFile, read_outcomes
from editledger.record.events import Event
from editledger.record.files import Json, sha256_file
from editledger.record.workspace import Where
from editledger.verdicts.runs import observations, plan_of, rows_of
from editledger.verdicts.standing import open_run
from editledger.verdicts.view import View, view
from editledger.workflow.batches import stage_due
from editledger.workflow.bench import Bench
from editledger.workflow.comparing import Files, paths_of
from editledger.workflow.experiment import Experiment, working_on
from editledger.workflow.planning import begin, plan_stage
from editledger.workflow.shards import Running

_AGAIN = "To begin again, withdraw the entry and copy it with `editledger new NAME --from ENTRY`."


def import_outcomes(
    entry: str,
    files: Files,
    *,
    stage: str,
    batch: str,
    arm: str,
    retrospective: bool = False,
    metric: str | None = None,
    filter: str | None = None,
    workspace: Where = ".",
) -> View:
    """Record one arm's outcomes. The stage is judged once all its arms are in, from one batch."""
    if not batch.strip():
        raise BadInput("Give the batch a name.")
    paths = paths_of(files)
    outcomes = read_outcomes(paths, metric=metric, filter=filter)
    sources = [{"name": path.name, "sha256": sha256_file(path)} for path in paths]
    with working_on(Bench(workspace), entry) as [experiment]:
        record, frozen = experiment.record, experiment.require_frozen()
        data: Json = {"stage": stage, "batch": batch, "arm": arm}
        origin = {"sources": sources, "metric": metric, "filter": filter}
        if earlier := record.last("import", **data):
            if any(earlier.data[key] != value for key, value in origin.items()):
                raise BadInput(f"The {arm} of batch {batch} is imported already, and cannot be replaced. {_AGAIN}")
            running = Running(experiment, record.by_hash(earlier.data["run"]))
        else:
            running, rows = _admit(experiment, outcomes, stage, batch, arm)
            data |= {
                "format": outcomes.format,
                "retrospective": retrospective or _predate(outcomes, paths, frozen),
            }
            running.store("import", arm, data | origin, rows)
        if not record.last("result", run=running.start.hash) and (result := running.result()):
            running.append("result", result)
        return view(record, [])


def _admit(
    experiment: Experiment, outcomes: OutcomeFile, stage: str, batch: str, arm: str
) -> tuple[Running, list[Json]]:
    """Check the outcomes against the plan. Only then does a first import start the run."""
    record = experiment.record
    if not experiment.entry.edit:
        raise BadInput(f"{experiment.name} is an assay, which has no outcomes to import.")
    stage_due(experiment, stage)
    if arm not in (arms := experiment.entry.stage_named(stage).arms):
        raise BadInput(f"The {stage} of {experiment.name} has no arm {arm!r}. {suggest(arm, arms)}")
    owner = "the tasks that `run --dry-run --json` lists"
    start, samples = open_run(record, stage), experiment.entry.stage_named(stage).samples
    if start and (start.data["source"], start.data["batch"]) == ("imported", batch):
        rows = outcome_rows(outcomes.rows, arm, [task.id for task in plan_of(record, start)], owner)
        require_same_documents(every := [*rows_of(record, start), *rows])
        require_same_samples(every, samples)
        return Running(experiment, start), rows
    if start and observations(record, start):
        raise BadInput(
            f"The {stage} of {experiment.name} began as batch {start.data['batch']} ({start.data['source']}). "
            f"Arms from different batches are never compared. {_AGAIN}"
        )
    plan = plan_stage([experiment], stage)
    require_same_samples(rows := outcome_rows(outcomes.rows, arm, [task.id for task in plan.tasks], owner), samples)
    if start:
        Running(experiment, start).append(
            "error", {"message": "It measured nothing, and gave way to an import.", "invalid": True}
        )
    about = {"batch": batch, "entries": [experiment.name], "source": "imported", "replicate": False}
    return Running(experiment, begin(experiment, stage, replace(plan, labels=[*plan.labels, "imported"]), about)), rows


def require_same_samples(rows: list[Json], frozen: int) -> None:
    """Otherwise an arm could be given only its best samples."""
    wanted: dict[str, int] = {}
    for (task, arm), count in Counter((row["task"], row["arm"]) for row in rows).items():
        if count != wanted.setdefault(task, frozen if frozen > 1 else count):
            raise BadInput(f"Task {task} has {count} samples in the {arm}, where every arm needs {wanted[task]}.")


def _predate(outcomes: OutcomeFile, paths: list[Path], freeze: Event) -> bool:
    times = [datetime.fromtimestamp(path.stat().st_mtime, UTC) for path in paths]
    made = min([*times, outcomes.created or times[0]])
    slack = 0.02 if made.microsecond else 1.0  # file times lag by a clock tick, and logs round down to the second
    return (datetime.fromisoformat(freeze.time) - made).total_seconds() > slack
