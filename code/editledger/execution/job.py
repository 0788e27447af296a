"""One stage of one batch as a value, and the runner that any process makes of it."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from editledger.errors import BadInput
from editledger.execution.adapter_cache import AdapterCache
from editledger.execution.base_cache import BaseCache
from editledger.execution.harness import Harnessed
from editledger.execution.http_client import HttpClient
from editledger.execution.runner import InProcess, Proven, Runner
from editledger.execution.server import ServerBackend
from editledger.execution.trial import Trial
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
    adapters = AdapterCache(bases.checkpoint(job.base), job.model, trial.champion, trial.increments)
    with ExitStack() as held:
        server = None
        if trial.stage.server:
            client = held.enter_context(closing(HttpClient(require_address(address), trial.stage.server)))
            server = ServerBackend(client, adapters, bases.tokens(job.base))
        if job.harness:
            yield Proven(Harnessed(job.harness, job.files, trial, adapters, server, home, in_place=home == bases.root))
        elif server:
            yield Proven(InProcess(server, trial))
        else:
            from editledger.execution.local import Local

            yield InProcess(Local(bases.engine(job.base), trial.champion, trial.increments), trial)
