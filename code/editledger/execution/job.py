"""One stage of one batch as a value, and the runner that any process makes of it."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from editledger.adapters.update import Update, all_low_rank
from editledger.adapters.whole_models import WholeModel, require_pinned
from editledger.errors import BadInput
from editledger.execution.adapter_cache import AdapterCache
from editledger.execution.base_cache import BaseCache
from editledger.execution.harness import Harnessed
from editledger.execution.http_client import HttpClient
from editledger.execution.runner import InProcess, Proven, Runner
from editledger.execution.server import ServerBackend
from editledger.execution.trial import Trial
from editledger.models.memory import reusing_buffers
from editledger.schema.base import Base
from editledger.schema.stage import Harness

SERVER = "EDITLEDGER_SERVER"


@dataclass(frozen=True)
class Job:
    trial: Trial
    base: Base
    model: str
    """The base's name in adapters, which holds no absolute path."""
    harness: Harness | None
    """As entry.toml has it, with this machine's paths."""
    files: dict[str, bytes]
    """Those of the workspace that the harness reads."""


def require_address(address: str | None) -> str:
    if not address:
        raise BadInput(
            "This stage runs on a server. Start the one that `editledger server ENTRY` prints, "
            f"and give its address with --server or {SERVER}."
        )
    return address


@contextmanager
def runner_here(job: Job, bases: BaseCache, home: Path, address: str | None) -> Iterator[Runner]:
    trial = job.trial
    if not (trial.stage.server or job.harness):
        from editledger.execution.local import Local

        increments = {arm: _found_here(update, job.base, bases) for arm, update in trial.increments.items()}
        local = Local(bases.engine(job.base), trial.champion, increments)
        with reusing_buffers():  # from one shard to the next
            yield InProcess(local, trial)
        return
    adapters = AdapterCache(bases.checkpoint(job.base), job.model, trial.champion, all_low_rank(trial.increments))
    with ExitStack() as held:
        server = None
        if trial.stage.server:
            client = held.enter_context(closing(HttpClient(require_address(address), trial.stage.server)))
            server = ServerBackend(client, adapters, bases.tokens(job.base))
        if job.harness:
            yield Proven(Harnessed(job.harness, job.files, trial, adapters, server, home, in_place=home == bases.root))
        elif server:
            yield Proven(InProcess(server, trial))


def _found_here(update: Update, base: Base, bases: BaseCache) -> Update:
    """A worker finds a checkpoint for itself, as it does the base."""
    if not isinstance(update, WholeModel):
        return update
    vector = bases.task_vector(base, update.vector.source)
    require_pinned(vector, update.vector.tuned.digest)
    return replace(update, vector=vector)
