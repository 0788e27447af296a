"""How a run sees any way of running shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from editledger.execution.backend import Backend
from editledger.execution.outcomes import run_shard
from editledger.execution.trial import Trial
from editledger.formats.tasks import Task
from editledger.record.files import Json
from editledger.record.values import Proof


@dataclass(frozen=True)
class Shard:
    """Tasks that some arms run and save together."""

    number: int
    tasks: Sequence[Task]
    arms: Sequence[str]


@dataclass(frozen=True)
class Finished:
    """A shard's outcomes, for the arms that it names."""

    shard: Shard
    rows: list[Json]
    where: Json
    """The device or server that ran it."""
    logs: dict[str, str] = field(default_factory=dict)
    """A harness's output, by arm."""
    transcripts: dict[str, list[Json]] = field(default_factory=dict)
    """A harness's, by arm."""
    proof: Proof | None = None
    """Of liveness, taken where it ran and as soon as it ended."""


class Runner(Protocol):
    """Runs shards somewhere."""

    def prove_live(self) -> Proof | None:
        """None where there is no way to prove it."""

    def run(self, shards: Sequence[Shard]) -> Iterator[Finished]:
        """Each arm of each shard once, in any order."""


@dataclass(frozen=True)
class InProcess:
    """Puts tasks to a backend and marks the replies in this process."""

    backend: Backend
    trial: Trial

    def prove_live(self) -> Proof:
        return self.backend.prove_live()

    def run(self, shards: Sequence[Shard]) -> Iterator[Finished]:
        for shard in shards:
            yield Finished(shard, run_shard(self.backend, self.trial, shard.tasks, shard.arms), self.backend.describe())


@dataclass
class Proven:
    """A server may restart and a worker may vanish, so there each shard lies between two proofs of liveness."""

    runner: Runner
    _begun: bool = False

    def prove_live(self) -> Proof | None:
        proof = self.runner.prove_live()
        self._begun = True
        return proof

    def run(self, shards: Sequence[Shard]) -> Iterator[Finished]:
        if not self._begun:
            self.prove_live()
        for done in self.runner.run(shards):
            yield replace(done, proof=self.prove_live())
