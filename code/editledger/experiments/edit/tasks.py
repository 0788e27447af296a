"""The tasks of a frozen stage."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from editledger.errors import LedgerError
from editledger.formats.tasks import Task, read_tasks
from editledger.record.events import Start
from editledger.record.log import Record
from editledger.record.runs import Planned
from editledger.schema.stage import Stage


def planned(task: Task) -> Planned:
    return Planned(task.id, task.content, task.group)


def frozen_tasks(record: Record, stage: Stage) -> list[Task]:
    return _snapshot(record.file(record.frozen, record.frozen.materials[stage.tasks]), stage)


def tasks_of_run(record: Record, stage: Stage, start: Start) -> dict[str, Task]:
    """By id. The frozen wording of a task wins over the grown pool's."""
    grown = _snapshot(record.file(start, start.pool), stage) if start.pool else []
    return {task.id: task for task in (*grown, *frozen_tasks(record, stage))}


def _snapshot(path: Path, stage: Stage) -> list[Task]:
    return _read_once(path, "")


@lru_cache(8)
def _read_once(path: Path, settings: str) -> list[Task]:
    """A snapshot is named by its hash, and most of a ledger's entries share theirs."""
    return read_tasks(path)


def pool_now(record: Record, stage: Stage) -> list[Planned]:
    """A pool may have grown since the freeze, or its file may be gone."""
    with suppress(LedgerError):
        return [planned(task) for task in read_tasks(record.workspace.material(stage.tasks))]
    return [planned(task) for task in frozen_tasks(record, stage)]
