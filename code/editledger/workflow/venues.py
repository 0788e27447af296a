"""Where a stage's shards run."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version

from editledger.adapters.factors import Adapter, zeros_like
from editledger.errors import BadInput
from editledger.execution.dask_cluster import Cluster, require_dask
from editledger.execution.dask_worker import WorkOrder
from editledger.execution.harness import HarnessFailed
from editledger.execution.http_client import checked_address
from editledger.execution.job import SERVER, Job, require_address, runner_here
from editledger.execution.runner import Runner
from editledger.execution.trial import Trial
from editledger.formats.tasks import read_tasks
from editledger.formats.toml import read_toml
from editledger.schema.arms import arms_of
from editledger.schema.entry import Entry
from editledger.schema.stages import Stage
from editledger.schema.tasks import SCORERS
from editledger.workflow.adapters import adapters, champion
from editledger.workflow.experiment import Experiment

_SCRIPT_BYTES = 1 << 24
"""A larger file that a harness's command names is no script, and is neither hashed nor sent."""


@dataclass(frozen=True)
class Venue:
    """What `run` was told about machines. None of it reaches the record."""

    server: str | None = None
    scheduler: str | None = None

    @property
    def address(self) -> str | None:
        return self.server or os.environ.get(SERVER)


def source_of(experiment: Experiment, name: str, venue: Venue) -> str:
    """How the record names the way in which a stage runs. Refuses one that cannot run."""
    if name == "assay":
        if venue.server or venue.scheduler:
            raise BadInput(f"{experiment.name} is an assay, which runs in this process. Drop --server and --scheduler.")
        return "local"
    stage = experiment.entry.stage_named(name)
    if not stage.harness and read_tasks(experiment.material(stage.tasks))[0].kind == "outside":
        raise BadInput(
            f"The tasks in {stage.tasks} have no `prompt`, `messages` or `choices`, so they cannot run here. "
            "Run them in your own harness and use `editledger import`."
        )
    if venue.server and not stage.server:
        raise BadInput(f"The {name} of {experiment.name} was frozen with no [stage.server]. Drop --server.")
    if venue.scheduler:
        require_dask()
    if stage.server and (venue.address or not venue.scheduler):  # a worker may know its own
        checked_address(require_address(venue.address))
    return "harness" if stage.harness else stage.server.kind if stage.server else "local"


def trial_of(batch: Sequence[Experiment], stage: Stage, repeat: int) -> Trial:
    first = batch[0]
    increments: dict[str, Adapter] = {}
    for experiment in batch:
        own = adapters(experiment, arms_of(0, experiment.entry.stage_named(stage.name).controls or 0))
        increments |= {f"{arm}@{experiment.name}": adapter for arm, adapter in own.items()}
    zero = zeros_like(increments[f"edit@{first.name}"])
    references = dict.fromkeys(stage.arms[: stage.references], zero)
    scorer = None if stage.scorer in SCORERS else first.source(stage.scorer)
    return Trial(stage, champion(first), references | increments, first.protocol(stage.protocol), scorer, repeat)


@contextmanager
def runner_for(batch: Sequence[Experiment], stage: Stage, repeat: int, venue: Venue) -> Iterator[Runner]:
    first = batch[0]
    try:
        with _opened(first, _job(first, trial_of(batch, stage, repeat)), venue) as runner:
            yield runner
    except HarnessFailed as failure:
        if not failure.logs:
            raise failure.error from None
        logs = "".join(f"==> {arm} <==\n{log}\n" for arm, log in failure.logs.items())
        [path] = first.record.store(f"{stage.name}-failed", ".log", logs.encode())
        raise type(failure.error)(f"{failure.error} The harness's output is in {path}.") from None


def _opened(first: Experiment, job: Job, venue: Venue) -> AbstractContextManager[Runner]:
    checkpoint, root = first.checkpoint, first.workspace.root
    if not venue.scheduler:
        return runner_here(job, first.bench.bases, root, venue.address)
    first.bench.tell("Waiting for the workers")
    order = WorkOrder(
        job=job,
        hashes=checkpoint.hashes,
        root=root,
        server=venue.address,
        device=first.bench.device,
        version=version("editledger"),
        nonce=secrets.token_hex(8),
    )
    return closing(Cluster(venue.scheduler, order))


def _job(experiment: Experiment, trial: Trial) -> Job:
    if not trial.stage.harness:
        return Job(trial, experiment.base, experiment.model_name, None, {})
    workspace, path = experiment.workspace, f"{experiment.record.folder}/entry.toml"
    written = read_toml(workspace.checked(path, experiment.require_frozen().files[path]), Entry)
    harness = written.stage_named(trial.stage.name).harness or trial.stage.harness
    files = {name: workspace.material(name).read_bytes() for name in harness.files}
    for word in harness.command:
        with suppress(BadInput, OSError):  # most words are not files of the workspace
            if (file := workspace.path(word)).is_file() and file.stat().st_size < _SCRIPT_BYTES:
                files[file.resolve().relative_to(workspace.root).as_posix()] = file.read_bytes()
    return Job(trial, experiment.base, experiment.model_name, harness, files)
