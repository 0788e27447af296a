"""Which tasks a run takes, in what order, and where its shards and looks end."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from editledger.record.files import sha256
from editledger.record.runs import Planned

_ENOUGH_GROUPS = 20
"""z cannot pass the root of the number of groups, so groups too large to give this many are sampled."""


def plan_screen(tasks: Sequence[Planned], shard_size: int) -> list[Planned]:
    return _sharded(tasks, shard_size, 0)


def plan_confirmation(pool: Sequence[Planned], limit: int, seed: int, looks: int, shard_size: int) -> list[Planned]:
    """Whole groups in an order that only the seed and their names decide, so a growing pool keeps it."""
    groups: dict[str, list[Planned]] = {}
    for task in sorted(pool, key=lambda task: task.id):
        groups.setdefault(_lot(seed, task.group or task.id), []).append(task)
    ordered = [groups[key] for key in sorted(groups)]
    enough = min(_ENOUGH_GROUPS, len(ordered), limit)
    if len(drawn := _first(ordered, limit)) < enough:
        share = limit // enough
        drawn = _first([sorted(group, key=lambda task: _lot(seed, task.id))[:share] for group in ordered], limit)
    total = sum(map(len, drawn))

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


def _lot(seed: int, name: str) -> str:
    return sha256(f"{seed} {name}".encode())


def _first(groups: list[list[Planned]], limit: int) -> list[list[Planned]]:
    before = accumulate(map(len, groups), initial=0)
    return [group for group, count in zip(groups, before, strict=False) if count < limit]


def _sharded(tasks: Sequence[Planned], most: int, first: int) -> list[Planned]:
    shards = -(-len(tasks) // most)
    return [replace(task, shard=first + i * shards // len(tasks)) for i, task in enumerate(tasks)]
