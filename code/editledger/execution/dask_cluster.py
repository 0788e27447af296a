"""Shards on the workers of a Dask cluster. Dask runs a lost worker's shard again, and it arrives once."""

import pickle
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec

from editledger.errors import BadInput, Unfinished
from editledger.execution import dask_worker as worker
from editledger.execution.liveness import headroom
from editledger.execution.runner import Finished, Shard
from editledger.record.files import sha256
from editledger.record.redaction import scrubbed
from editledger.record.values import Proof


class Cluster:
    """A runner that hands each shard to a worker."""

    def __init__(self, address: str, order: worker.WorkOrder) -> None:
        from distributed import Client

        self._address, packed = address, pickle.dumps(order)
        with self._reachable(ValueError), warnings.catch_warnings():
            self._client = Client(address, set_as_default=False)
            self._submit = partial(self._client.submit, pure=False)
            # As a task, it outlives any worker. Scattered data would be lost with the one that held it.
            warnings.filterwarnings("ignore", "Sending large graph")
            self._sent = self._submit(bytes, packed), sha256(packed)

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _reachable(self, *also: type[Exception]) -> Iterator[None]:
        from distributed import KilledWorker

        failures: tuple[type[Exception], ...] = (CancelledError, KilledWorker, OSError, *also)
        try:
            yield
        except failures as error:
            cause = scrubbed(f"{type(error).__name__}: {error}", address=self._address)
            raise Unfinished(f"The cluster failed ({cause}). The same command resumes the run.") from error

    def prove_live(self) -> Proof | None:
        """Each arm's weakest proof among the workers. One that joins later proves itself with its first shard."""
        with self._reachable():
            self._client.wait_for_workers(1)
            asked = [
                self._submit(worker.prove_live, *self._sent, workers=[name], allow_other_workers=True)
                for name in self._client.nthreads()
            ]
            proofs = [proof for future in asked if (proof := future.result())]
        if not proofs:
            return None
        return {arm: min((proof[arm] for proof in proofs), key=headroom) for arm in proofs[0]}

    def run(self, shards: Sequence[Shard]) -> Iterator[Finished]:
        from distributed import as_completed

        with self._reachable():
            # A partial is opaque to Dask, which would search a bare shard for keys of its own.
            futures = [self._submit(partial(worker.run_shard, shard=shard), *self._sent) for shard in shards]
            for future in as_completed(futures, loop=self._client.loop):
                finished, failure = future.result()
                yield from finished
                if failure:
                    raise failure


def require_dask() -> None:
    if not find_spec("distributed"):
        raise BadInput("Running on a cluster needs an extra: pip install 'editledger[cluster]'.")
