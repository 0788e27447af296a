"""What a Dask worker does. It shares no disk with the coordinator, and never sees the record."""

import os
import pickle
import secrets
import threading
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from editledger.errors import CheckFailed
from editledger.execution.base_cache import BaseCache
from editledger.execution.harness import HarnessFailed, write_files
from editledger.execution.job import SERVER, Job, runner_here
from editledger.execution.runner import Finished, Proven, Runner, Shard
from editledger.record.files import sha256
from editledger.record.values import Proof


@dataclass(frozen=True)
class WorkOrder:
    """What the coordinator sends each worker, once for a run."""

    job: Job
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
    """What this process keeps between shards."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(4)  # Dask's name for a worker is its address
        self.busy = threading.Lock()  # arms are hooks on one model, so it runs one shard at a time
        self._held = ExitStack()
        self._runner: tuple[str, Runner] | None = None
        self._bases = BaseCache(Path(), None)

    def runner(self, packed: bytes, digest: str) -> Runner:
        if not self._runner or self._runner[0] != digest:
            self._runner = None
            self._held.close()
            if sha256(packed) != digest:
                raise CheckFailed("What a worker received differs from what was sent.")
            self._runner = digest, self._unpack(pickle.loads(packed))
        return self._runner[1]

    def _unpack(self, order: WorkOrder) -> Runner:
        own = version("editledger")
        if own != order.version:
            raise CheckFailed(f"A worker has editledger {own}, and the coordinator {order.version}. Install the same.")
        if (self._bases.root, self._bases.device) != (order.root, order.device):
            self._bases = BaseCache(order.root, order.device)
        self._bases.reopen()
        self._bases.checkpoint(order.job.base).require(order.hashes)
        home = Path(self._held.enter_context(TemporaryDirectory(prefix="editledger-", ignore_cleanup_errors=True)))
        write_files(home, order.job.files)
        address = os.environ.get(SERVER) or order.server
        runner = self._held.enter_context(runner_here(order.job, self._bases, home, address))
        return runner if isinstance(runner, Proven) else Proven(runner)


_this = _Worker()


def prove_live(packed: bytes, digest: str) -> Proof | None:
    with _this.busy:
        return _this.runner(packed, digest).prove_live()


def run_shard(packed: bytes, digest: str, shard: Shard) -> tuple[list[Finished], HarnessFailed | None]:
    """Arms that finished come back even if another's harness failed."""
    finished = []
    with _this.busy:
        try:
            for done in _this.runner(packed, digest).run([shard]):
                finished.append(replace(done, where=done.where | {"worker": _this.name}))
        except HarnessFailed as failure:
            return finished, failure
    return finished, None
