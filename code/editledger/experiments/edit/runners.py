"""From a frozen stage to whatever runs its shards: this process, a server, a harness or a cluster."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from editledger.adapters.update import Update, no_change_like, on_top
from editledger.errors import BadInput
from editledger.execution.dask_cluster import Cluster, require_dask
from editledger.execution.dask_worker import WorkOrder
from editledger.execution.harness import HarnessFailed
from editledger.execution.http_client import checked_address
from editledger.execution.job import SERVER, Job, require_address, runner_here
from editledger.execution.runner import Runner
from editledger.execution.trial import Trial
from editledger.experiments.edit.adapters import champion
from editledger.experiments.edit.harness_files import from_the_root, frozen_files, home_for
from editledger.experiments.edit.placebos import any_adapters
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.experiment import Experiment
from editledger.experiments.runtime import Runtime
from editledger.schema.arms import EDIT, Arm, with_role
from editledger.schema.stage import Stage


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
    if runtime.server and not stage.server and not runtime.queued:
        raise BadInput(f"The {name} of {experiment.name} was frozen with no [stage.server]. Drop --server.")
    if runtime.scheduler:
        require_dask()
    if stage.server and (_address(runtime) or not runtime.scheduler):  # a worker may know its own
        checked_address(require_address(_address(runtime)))
    if stage.harness:
        return "harness"
    return stage.server.kind if stage.server else "local"


def trial_of(
    batch: Sequence[Experiment[EditEntry]], stage: Stage, repeat: int, arms: Sequence[Arm] | None = None
) -> Trial:
    """With the references, and `arms` or else each entry's edit and controls."""
    first = batch[0]
    increments: dict[str, Update] = {}
    for experiment in batch:
        own = [arm for arm in arms or experiment.entry.stage_named(stage.name).arms if not arm.is_reference]
        built = any_adapters(experiment, own)
        increments |= {arm.in_batch(experiment.name): built[arm] for arm in own}
    zero = no_change_like(increments[EDIT.in_batch(first.name)])
    references: dict[str, Update] = dict.fromkeys(with_role("reference", arms or stage.arms), zero)
    scorer = first.code(stage.scorer_function) if stage.scorer_function else None
    return Trial(stage, champion(first), references | increments, first.protocol(stage.protocol), scorer, repeat)


def from_the_base(trial: Trial) -> Trial:
    """The same edit with its champions, against references that have none."""
    increments = {
        arm: increment if Arm(arm).is_reference else on_top(trial.champion, increment)
        for arm, increment in trial.increments.items()
    }
    return replace(trial, champion={}, increments=increments)


@contextmanager
def runner_for(first: Experiment[EditEntry], trial: Trial) -> Iterator[Runner]:
    job = _job(first, trial)
    try:
        with home_for(first.workspace, job.files) as home, _opened(first, job, home) as runner:
            yield runner
    except HarnessFailed as failure:
        if not failure.logs:
            raise failure.error from None
        logs = "".join(f"==> {arm} <==\n{log}\n" for arm, log in failure.logs.items())
        path, _ = first.record.store(f"{trial.stage.name}-failed", ".log", logs.encode())
        raise type(failure.error)(f"{failure.error} The harness's output is in {path}.") from None


def _opened(first: Experiment[EditEntry], job: Job, home: Path) -> AbstractContextManager[Runner]:
    runtime = first.runtime
    hashes = first.checkpoint.hashes
    if not runtime.scheduler:
        return runner_here(job, runtime.bases, home, _address(runtime))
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
    files = frozen_files(experiment.record, trial.stage.name, harness)
    return Job(trial, experiment.base, experiment.model_name, from_the_root(workspace, harness, files), files)
