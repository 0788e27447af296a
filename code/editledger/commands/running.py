"""run: start or resume the stage that is due, and see it to its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from editledger.experiments.batches import Batch, batches
from editledger.experiments.experiment import opened, working_on
from editledger.experiments.kind import Workload
from editledger.experiments.programme import Programme
from editledger.experiments.running import Running, failures_recorded
from editledger.experiments.runtime import Progress, Runtime
from editledger.experiments.views import view
from editledger.record.runs import plan_of
from editledger.record.view import View
from editledger.record.workspace import Where


def run(
    entries: str | Sequence[str],
    *,
    stage: str | None = None,
    replicate: bool = False,
    workspace: Where = ".",
    device: str | None = None,
    server: str | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> list[View]:
    """Run or resume each entry's next stage. Edits named together share one batch, and so their references."""
    runtime = Runtime(workspace, device, progress, server, scheduler)
    require_device(runtime)
    with working_on(runtime, entries) as experiments:
        for batch in batches(experiments, stage, replicate):
            run_batch(batch)
        programme = Programme(runtime.workspace)
        return [view(experiment.record, [], programme) for experiment in experiments]


def require_device(runtime: Runtime) -> None:
    """A slip in its name must not begin a run."""
    if runtime.device and not runtime.scheduler:
        from editledger.models.loading import choose_device

        choose_device(runtime.device)


def run_batch(batch: Batch, name: str | None = None) -> list[Running[Any]]:
    runs = batch.resume_or_begin(name)
    with failures_recorded(runs):
        batch.kind.run(runs)
    return runs


@dataclass(frozen=True, kw_only=True)
class Cost(Workload):
    """What a run would take. A confirmation may stop sooner."""

    entries: list[str]
    stage: str
    shards: int
    shards_done: int
    tasks: list[str]
    """In the order in which they run."""


def dry_run(
    entries: str | Sequence[str], *, stage: str | None = None, replicate: bool = False, workspace: Where = "."
) -> list[Cost]:
    """What `run` would do. No model is loaded, and nothing is recorded."""
    return [_cost(batch) for batch in batches(opened(Runtime(workspace), entries), stage, replicate)]


def _cost(batch: Batch) -> Cost:
    begun = batch.begun()
    tasks = plan_of(begun[0].record, begun[0].start) if begun else batch.plan().tasks
    done = begun[0].arms_done() if begun else {}
    return Cost(
        **vars(batch.kind.workload(batch.experiments, batch.stage, tasks)),
        entries=batch.names,
        stage=batch.stage,
        shards=len({task.shard for task in tasks}),
        shards_done=sum(arms.issuperset(begun[0].start.arms) for arms in done.values()),
        tasks=[task.id for task in tasks],
    )
