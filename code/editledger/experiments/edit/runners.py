"""From a frozen stage to whatever runs its shards: this process, a server, a harness or a cluster."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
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
from editledger.experiments.edit.adapters import adapters, champion
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.experiment import Experiment
from editledger.experiments.runtime import Runtime
from editledger.schema.arms import EDIT, with_role
from editledger.schema.stage import Stage

_SCRIPT_BYTES = 1 << 24
"""A larger file that a harness's command names is no script, and is neither hashed nor sent."""


def _address(runtime: Runtime) -> str | None:
    return runtime.server or os.environ.get(SERVER)


def source_of(experiment: Experiment[EditEntry], name: str) -> str:
    stage = experiment.entry.stage_named(name)
    runtime = experiment.runtime
    if name in experiment.record.frozen.outside:
        raise BadInput(
            f"The tasks in {stage.tasks} have no `prompt`, `messages` or `choices`, so they cannot run here. "
            "Run them in your own harness and use `editledger import`."
        )
    if runtime.server and not stage.server:
        raise BadInput(f"The {name} of {experiment.name} was frozen with no [stage.server]. Drop --server.")
    if runtime.scheduler:
        require_dask()
    if stage.server and (_address(runtime) or not runtime.scheduler):  # a worker may know its own
        checked_address(require_address(_address(runtime)))
    if stage.harness:
        return "harness"
    return stage.server.kind if stage.server else "local"


def trial_of(batch: Sequence[Experiment[EditEntry]], stage: Stage, repeat: int) -> Trial:
    first = batch[0]
    increments: dict[str, Adapter] = {}
    for experiment in batch:
        own = [arm for arm in experiment.entry.stage_named(stage.name).arms if not arm.is_reference]
        built = adapters(experiment, own)
        increments |= {arm.in_batch(experiment.name): built[arm] for arm in own}
    zero = zeros_like(increments[EDIT.in_batch(first.name)])
    references: dict[str, Adapter] = dict.fromkeys(with_role("reference", stage.arms), zero)
    scorer = first.code(stage.scorer_function) if stage.scorer_function else None
    return Trial(stage, champion(first), references | increments, first.protocol(stage.protocol), scorer, repeat)


@contextmanager
def runner_for(batch: Sequence[Experiment[EditEntry]], stage: Stage, repeat: int) -> Iterator[Runner]:
    first = batch[0]
    try:
        with _opened(first, _job(first, trial_of(batch, stage, repeat))) as runner:
            yield runner
    except HarnessFailed as failure:
        if not failure.logs:
            raise failure.error from None
        logs = "".join(f"==> {arm} <==\n{log}\n" for arm, log in failure.logs.items())
        path, _ = first.record.store(f"{stage.name}-failed", ".log", logs.encode())
        raise type(failure.error)(f"{failure.error} The harness's output is in {path}.") from None


def _opened(first: Experiment[EditEntry], job: Job) -> AbstractContextManager[Runner]:
    runtime = first.runtime
    hashes = first.checkpoint.hashes
    if not runtime.scheduler:
        return runner_here(job, runtime.bases, first.workspace.root, _address(runtime))
    runtime.tell("Waiting for the workers")
    order = WorkOrder(
        job=job,
        hashes=hashes,
        root=first.workspace.root,
        server=_address(runtime),
        device=runtime.device,
        version=version("editledger"),
        nonce=secrets.token_hex(8),
    )
    return closing(Cluster(runtime.scheduler, order))


def _job(experiment: Experiment[EditEntry], trial: Trial) -> Job:
    if not trial.stage.harness:
        return Job(trial, experiment.base, experiment.model_name, None, {})
    workspace = experiment.workspace
    harness = experiment.as_written.stage_named(trial.stage.name).harness or trial.stage.harness
    files = {name: workspace.material(name).read_bytes() for name in harness.files}
    for word in harness.command:
        with suppress(BadInput, OSError):  # most words are not files of the workspace
            file = workspace.path(word)
            if file.is_file() and file.stat().st_size < _SCRIPT_BYTES:
                files[file.resolve().relative_to(workspace.root).as_posix()] = file.read_bytes()
    return Job(trial, experiment.base, experiment.model_name, harness, files)
