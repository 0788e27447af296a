"""run: start or resume the stage that is due, and see it to its verdict."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from editledger.errors import InvalidRun, LedgerError
from editledger.formats.families import read_families
from editledger.record.environment import environment, without_paths
from editledger.record.workspace import Where
from editledger.schema.measures import SPLITS
from editledger.verdicts.assay import curve, select
from editledger.verdicts.standing import ending
from editledger.verdicts.view import View, view
from editledger.workflow.batches import Batch, batches
from editledger.workflow.bench import Bench, Progress
from editledger.workflow.experiment import working_on
from editledger.workflow.planning import begin
from editledger.workflow.shards import Running, run_shards
from editledger.workflow.venues import Venue, source_of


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
    venue = Venue(server, scheduler)
    if device and not scheduler:  # a slip here must not begin a run
        from editledger.models.loading import choose_device

        choose_device(device)
    with working_on(Bench(workspace, device, progress), entries) as experiments:
        for batch in batches(experiments, stage, replicate):
            running = _resume_or_begin(batch, venue)
            with _errors_recorded(running):
                if batch.stage == "assay":
                    _run_assay(running[0])
                else:
                    run_shards(running, venue)
        return [view(experiment.record, []) for experiment in experiments]


def _resume_or_begin(batch: Batch, venue: Venue) -> list[Running]:
    source = source_of(batch.experiments[0], batch.stage, venue)
    if not (starts := batch.starts()):
        plan, names = batch.plan(), [experiment.name for experiment in batch.experiments]
        about = {"batch": secrets.token_hex(4), "entries": names, "source": source, "replicate": batch.replicate}
        starts = [begin(experiment, batch.stage, plan, about) for experiment in batch.experiments]
    return [Running(experiment, start) for experiment, start in zip(batch.experiments, starts, strict=True)]


@contextmanager
def _errors_recorded(running: list[Running]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = without_paths(str(error) if isinstance(error, LedgerError) else f"{type(error).__name__}: {error}")
        for each in running:
            if not ending(each.experiment.record, each.start):
                with suppress(OSError):  # a full disk must not hide the first error
                    each.append("error", {"message": message, "invalid": isinstance(error, InvalidRun)})
        raise


def _run_assay(running: Running) -> None:
    from editledger.assays.npz import Npz
    from editledger.engine.start import describe

    experiment, record = running.experiment, running.experiment.record
    if not (assay := experiment.entry.assay):
        return
    families, engine = read_families(experiment.material(assay.materials)), experiment.engine
    dev, test = ([family for family in families if family.split == split] for split in SPLITS)
    npz = Npz(engine, assay)
    experiment.bench.tell(f"Sweeping the blocks of {experiment.name}")
    if not (selection := record.last("selection", run=running.start.hash)):
        rows = npz.sweep(dev)
        selection = running.store("selection", "sweep", {"block": select(curve(rows))}, rows)
    # Only now, with the block on disk, does the model see a test family.
    for shard, split in enumerate((dev, test)):
        if not running.has(shard):
            rows = npz.evaluate(split, selection.data["block"])
            running.store(
                "shard", SPLITS[shard], {"shard": shard, "environment": environment(**describe(engine))}, rows
            )
    running.append("result", running.result() or {})
