"""What is due, in the order in which the queue takes it."""

from dataclasses import dataclass

from editledger.experiments.programme import Programme
from editledger.record.log import Record
from editledger.record.runs import open_run, results
from editledger.record.status import Status


@dataclass(frozen=True)
class Waiting:
    """An entry in the queue."""

    entry: str
    stage: str | None
    """None where it waits to be promoted."""
    batch: str | None = None
    """That of its unfinished run."""
    reason: str | None = None
    """Why the queue must pass it by."""
    next: str | None = None


def waiting(programme: Programme, statuses: list[Status] | None = None) -> list[Waiting]:
    """Promotions, unfinished runs, confirmations, and last the screens, which a promotion would make stale."""
    lines = []
    for status in statuses or map(programme.status, programme.ledger.values()):
        record = programme.ledger[status.name]
        line = _line(programme, record, status)
        if line:
            since = max(event.time for event in (record.frozen, *results(record).values()))
            lines.append(((bool(line.stage), not line.batch, line.stage != "confirm", since), line))
    return [line for _, line in sorted(lines, key=lambda pair: pair[0])]


def _line(programme: Programme, record: Record, status: Status) -> Waiting | None:
    name, stage, command = status.name, status.due, status.next or ""
    if command.startswith("editledger promote"):
        return Waiting(name, None)
    if command.startswith("editledger new"):
        return Waiting(name, stage, reason=programme.stale(record), next=command)
    if not stage:
        return None
    if command.startswith("editledger import"):
        return Waiting(name, stage, reason=f"The {stage} of {name} is imported.", next=command)
    start = open_run(record, stage)
    if command:
        return Waiting(name, stage, start.batch if start else None)
    if programme.stale(record) and programme.has_moved(record):
        return None
    return Waiting(name, stage, reason=programme.obstacle(record))
