"""One stage of one batch: all that a process needs in order to run its shards."""

from collections.abc import Mapping
from dataclasses import dataclass

from editledger.adapters.factors import Adapter
from editledger.adapters.update import Update
from editledger.formats.tasks import Task
from editledger.record.files import sha256
from editledger.schema.arms import Arm
from editledger.schema.protocol import Protocol
from editledger.schema.stage import Stage


@dataclass(frozen=True)
class Trial:
    """The arms of a batch, and how tasks are put to them."""

    stage: Stage
    champion: Adapter
    increments: Mapping[str, Update]
    """By arm: reference, reference2, then edit@ENTRY, control1@ENTRY and so on for each entry of the batch."""
    protocol: Protocol
    scorer_source: bytes | None = None
    repeat: int = 0
    """A replicate samples from other seeds than the run that it repeats."""

    def seed(self, task: Task, sample: int, arm: str) -> int:
        role = Arm(arm).own_name
        return int(sha256(f"{self.stage.seed} {self.repeat} {task.id} {sample} {role}".encode())[:7], 16)
