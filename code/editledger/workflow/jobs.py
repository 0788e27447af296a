"""One stage of one batch as a value, and the runner that any process makes of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from editledger.backends.served import Served
from editledger.backends.shelf import Shelf
from editledger.backends.wire import Wire
from editledger.errors import BadInput
from editledger.models.checkpoint import Checkpoint
from editledger.schema.stages import Harness
from editledger.trials.runner import InProcess, Proven, Runner
from editledger.trials.trial import Trial
from editledger.workflow.harness import Harnessed

if TYPE_CHECKING:
    from editledger.engine.core import Engine

SERVER = "EDITLEDGER_SERVER"


@dataclass(frozen=True)
class Job:
    trial: Trial
    model: str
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
def runner_here(
    job: Job, checkpoint: Checkpoint, engine: Callable[[], "Engine"], home: Path, address: str | None
) -> Iterator[Runner]:
    trial, server = job.trial, job.trial.stage.server
    shelf = Shelf(checkpoint, job.model, trial.champion, trial.increments)
    with ExitStack() as held:
        served = Served(held.enter_context(closing(Wire(require_address(address), server))), shelf) if server else None
        if job.harness:
            yield Proven(Harnessed(job.harness, job.files, trial, shelf, served, home))
        elif served:
            yield Proven(InProcess(served, trial))
        else:
            from editledger.backends.local import Local

            yield InProcess(Local(engine(), trial.champion, trial.increments), trial)
