"""Shards on the workers of a Dask cluster. Dask runs a lost worker's shard again, and it arrives once."""

import pickle
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from editledger.backends.privacy import scrubbed
from editledger.errors import BadInput, Unfinished
from editledger.record.files import Json, sha256
from editledger.trials.runner import Finished, Shard
from editledger.workflow import worker

if TYPE_CHECKING:
    from distributed import Client


class Cluster:
    def __init__(self, client: "Client", parcel: worker.Parcel) -> None:
        self._client, self._submit = client, partial(client.submit, pure=False)
        packed = pickle.dumps(parcel)
        # As a task, it outlives any worker. Scattered data would be lost with the one that held it.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            self._sent = self._submit(bytes, packed), sha256(packed)

    def prove_live(self) -> Json | None:
        """Each arm's weakest proof among the workers. One that joins later proves itself with its first shard."""
        self._client.wait_for_workers(1)
        asked = [
            self._submit(worker.prove_live, *self._sent, workers=[name], allow_other_workers=True)
            for name in self._client.nthreads()
        ]
        if not (proofs := [proof for future in asked if (proof := future.result())]):
            return None
        return {
            arm: min((proof[arm] for proof in proofs), key=lambda seen: seen["shift"] - 2 * seen["noise"])
            for arm in proofs[0]
        }

    def run(self, shards: Sequence[Shard]) -> Iterator[Finished]:
        from distributed import as_completed

        # A partial is opaque to Dask, which would search a bare shard for keys of its own.
        for future in as_completed([self._submit(partial(worker.run_shard, shard=s), *self._sent) for s in shards]):
            yield future.result()


def require_dask() -> None:
    if not find_spec("distributed"):
        raise BadInput("Running on a cluster needs an extra: pip install 'editledger[cluster]'.")


@contextmanager
def connected(address: str, parcel: worker.Parcel) -> Iterator[Cluster]:
    from distributed import Client, KilledWorker

    resume = "The same command resumes the run."
    try:
        client = Client(address, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise Unfinished(f"The scheduler cannot be reached ({scrubbed(str(error), address=address)}).") from error
    try:
        with client:
            yield Cluster(client, parcel)
    except KilledWorker as error:
        raise Unfinished(f"Several workers died on one shard. See their logs. {resume}") from error
    except (CancelledError, ConnectionError) as error:
        raise Unfinished(f"The scheduler was lost. {resume}") from error
