"""How the workflow sees any way of running shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from editledger.backends.interface import Backend
from editledger.formats.tasks import Task
from editledger.record.files import Json
from editledger.trials.trial import Trial, run_shard


@dataclass(frozen=True)
class Shard:
    number: int
    tasks: Sequence[Task]
    arms: Sequence[str]


@dataclass(frozen=True)
class Finished:
    shard: Shard
    rows: list[Json]
    where: Json
    """The device or server that ran it."""


class Runner(Protocol):
    def prove_live(self) -> Json | None:
        """None where there is no way to prove it."""

    def run(self, shards: Sequence[Shard]) -> Iterator[Finished]:
        """Each shard once and whole, in any order."""


@dataclass(frozen=True)
class InProcess:
    backend: Backend
    trial: Trial

    def prove_live(self) -> Json:
        return self.backend.prove_live()

    def run(self, shards: Sequence[Shard]) -> Iterator[Finished]:
        for shard in shards:
            yield Finished(shard, run_shard(self.backend, self.trial, shard.tasks, shard.arms), self.backend.describe())
