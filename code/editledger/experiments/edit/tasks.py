"""The tasks of a frozen stage or guardrail, and how the record knows them."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from editledger.errors import LedgerError
from editledger.experiments.edit.breakdowns import labels_of
from editledger.fitting.sources import texts_of
from editledger.formats.tasks import Task, read_frozen, read_tasks
from editledger.record.events import Start
from editledger.record.log import Record
from editledger.record.runs import Planned
from editledger.schema.stage import Guardrail, JudgedTasks, Stage

_MOST_SHARING = 4
"""A text that more tasks than this show, such as a bare instruction, tells none of them from the others."""


def planned(tasks: Sequence[Task], source: str, by: Sequence[str] | None = None) -> list[Planned]:
    """`source` names their set."""
    shown = [{Task(prompt=text).content for text in texts_of(task)} - {task.content} for task in tasks]
    counts = Counter(digest for digests in shown for digest in digests)
    return [
        Planned(
            task.id,
            task.content,
            task.group,
            source=source,
            shown=sorted(digest for digest in digests if counts[digest] <= _MOST_SHARING),
            columns=labels_of(task, by) if by else {},
        )
        for task, digests in zip(tasks, shown, strict=True)
    ]


def planned_for(stage: Stage, tasks: Sequence[Task]) -> list[Planned]:
    return planned(tasks, stage.tasks, stage.by)


def frozen_tasks(record: Record, stage: Stage) -> list[Task]:
    return _snapshot(record.file(record.frozen, record.frozen.materials[stage.tasks]), stage)


def guardrail_tasks(record: Record, guardrail: Guardrail) -> list[Task]:
    path = record.file(record.frozen, record.frozen.guardrails[guardrail.name]["tasks"])
    return read_tasks(path) if guardrail.text else _snapshot(path, guardrail)


def tasks_of_run(record: Record, stage: Stage, start: Start) -> dict[str, Task]:
    """By id. The frozen wording of a task wins over the grown pool's."""
    grown = _snapshot(record.file(start, start.pool), stage) if start.pool else []
    return {task.id: task for task in (*grown, *frozen_tasks(record, stage))}


def _snapshot(path: Path, settings: JudgedTasks) -> list[Task]:
    return _read_once(path, type(settings), settings.model_dump_json())


@lru_cache(8)
def _read_once(path: Path, table: type[JudgedTasks], settings: str) -> list[Task]:
    """A snapshot is named by its hash, and most of a ledger's entries share theirs."""
    return read_frozen(path, table.model_validate_json(settings))


def pool_now(record: Record, stage: Stage) -> list[Planned]:
    """A pool may have grown since the freeze, or its file may be gone. One of the policy's sets never changes."""
    if not stage.set:
        with suppress(LedgerError):
            return planned_for(stage, read_frozen(record.workspace.material(stage.tasks), stage))
    return planned_for(stage, frozen_tasks(record, stage))


def too_few(stage: Stage, fresh: int, pool: int) -> str | None:
    if stage.reuse or 2 * fresh >= (stage.limit or 1):
        return None
    remedy = "Add tasks to the file, or declare `reuse = true` in a new entry."
    if stage.set:
        remedy = "The operator can name a larger set in policy.toml, for a new entry to take."
    return (
        f"Too few fresh tasks remain in {stage.set or stage.tasks}: {fresh} of {pool}, where the confirmation "
        f"plans {stage.limit} and needs half of that. A task is spent if it was measured or tuned on before. {remedy}"
    )


def too_few_groups(stage: Stage, tasks: Sequence[Planned | Task], alpha: float) -> str | None:
    from editledger.statistics.sequential import design

    groups, needed = len({task.group or task.id for task in tasks}), math.ceil(min(design(alpha).success) ** 2)
    if groups >= needed:
        return None
    return (
        f"The confirmation on {stage.tasks} has {groups} independent groups or tasks, and no edit could pass "
        f"with fewer than {needed}. Give it more, or finer groups."
    )
