"""Which tasks a run takes, in what order, and where its shards and looks end."""

from collections.abc import Sequence
from dataclasses import replace

from editledger.record.files import sha256
from editledger.verdicts.stage import Planned


def plan_screen(tasks: Sequence[Planned], shard_size: int) -> list[Planned]:
    return _sharded(tasks, shard_size, 0)


def plan_confirmation(pool: Sequence[Planned], limit: int, seed: int, looks: int, shard_size: int) -> list[Planned]:
    """Whole groups in an order that only the seed and their names decide, so a growing pool keeps it."""
    groups: dict[str, list[Planned]] = {}
    for task in sorted(pool, key=lambda task: task.id):
        groups.setdefault(sha256(f"{seed} {task.group or task.id}".encode()), []).append(task)
    drawn: list[list[Planned]] = []
    total = 0
    for key in sorted(groups):
        if total < limit:
            drawn.append(groups[key])
            total += len(groups[key])

    by_look: dict[int, list[Planned]] = {}
    count = 0
    for group in drawn:
        count += len(group)
        look = -(-count * looks // total) - 1
        by_look.setdefault(look, []).extend(replace(task, look=look) for task in group)
    plan: list[Planned] = []
    for tasks in by_look.values():
        plan += _sharded(tasks, shard_size, plan[-1].shard + 1 if plan else 0)
    return plan


def _sharded(tasks: Sequence[Planned], most: int, first: int) -> list[Planned]:
    shards = -(-len(tasks) // most)
    return [replace(task, shard=first + i * shards // len(tasks)) for i, task in enumerate(tasks)]
