"""What a Dask worker does. It shares no disk with the coordinator, and never sees the record."""

import os
import pickle
import secrets
import threading
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from editledger.errors import CheckFailed
from editledger.models.checkpoint import Checkpoint
from editledger.models.locate import locate
from editledger.record.files import Json, sha256, write_atomic
from editledger.record.workspace import inside
from editledger.schema.entry import Base
from editledger.trials.runner import Finished, Proven, Runner, Shard
from editledger.workflow.jobs import SERVER, Job, runner_here

if TYPE_CHECKING:
    from editledger.engine.core import Engine


@dataclass(frozen=True)
class Parcel:
    job: Job
    base: Base
    hashes: dict[str, str]
    """The frozen base's."""
    root: Path
    """The coordinator's workspace, in case the base lies there for the worker too."""
    server: str | None
    device: str | None
    version: str
    nonce: str
    """So that no run inherits another's runner, or its proof."""


class _Worker:
    def __init__(self) -> None:
        self.name = secrets.token_hex(4)  # Dask's name for a worker is its address
        self.busy = threading.Lock()  # arms are hooks on one model, so it runs one shard at a time
        self._held = ExitStack()
        self._runner: tuple[str, Runner] | None = None
        self._engine: tuple[object, Engine] | None = None

    def runner(self, packed: bytes, digest: str) -> Runner:
        if not self._runner or self._runner[0] != digest:
            self._runner = None
            self._held.close()
            if sha256(packed) != digest:
                raise CheckFailed("What a worker received differs from what was sent.")
            self._runner = digest, self._unpack(pickle.loads(packed))
        return self._runner[1]

    def _unpack(self, parcel: Parcel) -> Runner:
        if (own := version("editledger")) != parcel.version:
            raise CheckFailed(f"A worker has editledger {own}, and the coordinator {parcel.version}. Install the same.")
        checkpoint = locate(parcel.base, parcel.root)
        checkpoint.require(parcel.hashes)
        home = Path(self._held.enter_context(TemporaryDirectory(prefix="editledger-", ignore_cleanup_errors=True)))
        for name, data in parcel.job.files.items():
            write_atomic(path := inside(home, name), data)
            path.chmod(0o700)
        engine = partial(self._loaded, checkpoint, parcel.base.dtype, parcel.device)
        address = os.environ.get(SERVER) or parcel.server
        runner = self._held.enter_context(runner_here(parcel.job, checkpoint, engine, home, address))
        return runner if isinstance(runner, Proven) else Proven(runner)

    def _loaded(self, checkpoint: Checkpoint, dtype: str, device: str | None) -> "Engine":
        if not self._engine or self._engine[0] != (checkpoint.digest, dtype, device):
            from editledger.engine.start import start_engine

            self._engine = None
            self._engine = (checkpoint.digest, dtype, device), start_engine(checkpoint, dtype, device)
        return self._engine[1]


_this = _Worker()


def prove_live(packed: bytes, digest: str) -> Json | None:
    with _this.busy:
        return _this.runner(packed, digest).prove_live()


def run_shard(packed: bytes, digest: str, shard: Shard) -> Finished:
    with _this.busy:
        [done] = _this.runner(packed, digest).run([shard])
    return replace(done, where=done.where | {"worker": _this.name})
