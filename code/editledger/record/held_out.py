"""Held-out accounting: which tasks were tuned on or seen, and when. A task is known by its id and by its content."""

from collections.abc import Iterable, Iterator

from editledger.record.events import Freeze, Measurement, Result, Selection, Shard, Start, Tuning
from editledger.record.log import Ledger, Record
from editledger.record.runs import Planned, plan_of, results, starts

HELD_OUT_EVENTS = (Tuning, Freeze, Start, Measurement, Result)


class TaskSet:
    """Tasks, which are recognised again under another id or in another file."""

    def __init__(self, tasks: Iterable[Planned] = ()) -> None:
        self._keys: set[str] = set()
        self.add(tasks)

    def add(self, tasks: Iterable[Planned]) -> None:
        self._keys.update(key for task in tasks for key in _keys(task))

    def __contains__(self, task: Planned) -> bool:
        return not self._keys.isdisjoint(_keys(task))


def _keys(task: Planned) -> list[str]:
    return [f"id {task.id}", f"content {task.content}"] if task.content else [f"id {task.id}"]


def lineage(ledger: Ledger, names: Iterable[str]) -> list[str]:
    """These entries, those that they build or stack on, and so on back."""
    found = list(dict.fromkeys(names))
    for name in found:
        freeze = ledger[name].freeze if name in ledger else None
        if freeze:
            found += [parent for parent in freeze.parents if parent not in found]
    return [name for name in found if name in ledger]


def read_by(events: Iterable[Tuning]) -> TaskSet:
    return TaskSet(Planned(*_id_and_content(task)) for event in events for task in event.tasks)


def _id_and_content(recorded: str) -> tuple[str, str]:
    name, _, content = recorded.rpartition("\t")
    return name, content


def tuned_on(ledger: Ledger, names: Iterable[str]) -> TaskSet:
    """Everything that these entries or their ancestors were ever fitted, swept or pre-tested on."""
    return read_by(event for name in lineage(ledger, names) for event in ledger[name].all(Tuning))


def measured(record: Record, start: Start) -> Iterator[tuple[Measurement, list[Planned]]]:
    """Each event that put results of this run in the ledger, with their tasks."""
    plan = plan_of(record, start)
    for event in record.of_run(Measurement, start):
        match event:
            case Selection():
                yield event, [task for task in plan if task.shard == 0]
            case Shard():
                yield event, [task for task in plan if task.shard == event.shard]
            case _:
                yield event, plan


class HeldOut:
    """Says which tasks are fresh. Nothing else in the package decides that."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._first_seen: dict[str, str] = {}
        """When each task's result first stood in the ledger."""
        for record in ledger.values():
            for start in record.all(Start):
                for event, tasks in measured(record, start):
                    self._note(tasks, event.time)

    def _note(self, tasks: Iterable[Planned], time: str) -> None:
        for task in tasks:
            for key in _keys(task):
                self._first_seen[key] = min(time, self._first_seen.get(key, time))

    def _spent(self, tasks: Iterable[Planned], known: TaskSet, before: str) -> list[Planned]:
        def seen(task: Planned) -> bool:
            return any(self._first_seen.get(key, before) < before for key in _keys(task))

        return [task for task in tasks if task in known or seen(task)]

    def spent_for(self, name: str, tasks: Iterable[Planned]) -> list[Planned]:
        """Those that are not fresh for a frozen entry."""
        record = self._ledger[name]
        known = tuned_on(self._ledger, [name])
        for start in starts(record, "screen"):
            known.add(plan_of(record, start))
        return self._spent(tasks, known, before=record.all(Freeze)[0].time)

    def spent_by_anyone(self, tasks: Iterable[Planned]) -> list[Planned]:
        """Those that any entry was measured or tuned on."""
        return self._spent(tasks, tuned_on(self._ledger, self._ledger), before="9999")

    def double_use(self, name: str) -> list[Planned]:
        """Tasks that a confirmation took for fresh, and that the ledger now shows were not."""
        record = self._ledger[name]
        result = results(record).get("confirm")
        if not result or "reused" in result.labels:
            return []
        start = record.by_hash(Start, result.run)
        used = {task: None for _, tasks in measured(record, start) for task in tasks}
        return self.spent_for(name, used)
