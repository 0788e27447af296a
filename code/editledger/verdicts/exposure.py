"""Held-out accounting: which tasks were tuned on or seen, and when. A task is known by its id and by its content."""

from collections.abc import Iterable, Iterator, Mapping

from editledger.record.events import Event, Record
from editledger.verdicts.runs import observations, plan_of
from editledger.verdicts.stage import Planned

TUNING = ("fit", "sweep", "pretest", "inherit")
KINDS = frozenset({*TUNING, "freeze", "start", "selection", "shard", "import", "result"})


class Tasks:
    def __init__(self, tasks: Iterable[Planned] = ()) -> None:
        self._keys: set[str] = set()
        self.add(tasks)

    def add(self, tasks: Iterable[Planned]) -> None:
        self._keys.update(key for task in tasks for key in _keys(task))

    def __contains__(self, task: Planned) -> bool:
        return not self._keys.isdisjoint(_keys(task))


def _keys(task: Planned) -> list[str]:
    return [f"id {task.id}", *([f"content {task.content}"] if task.content else [])]


def lineage(records: Mapping[str, Record], names: Iterable[str]) -> list[str]:
    """These entries, those that they build or stack on, and so on back."""
    found = list(dict.fromkeys(names))
    for name in found:
        if name in records and (freeze := records[name].last("freeze")):
            found += [parent for parent in freeze.data["parents"] if parent not in found]
    return [name for name in found if name in records]


def tuned_on(records: Mapping[str, Record], names: Iterable[str]) -> Tasks:
    """Everything that these entries or their ancestors were ever fitted, swept or pre-tested on."""
    return Tasks(
        Planned(*task.rsplit("\t", 1))
        for name in lineage(records, names)
        for event in records[name].events
        if event.kind in TUNING
        for task in event.data["tasks"]
    )


def measured(record: Record, start: Event) -> Iterator[tuple[Event, list[Planned]]]:
    """Each event that put results of this run in the ledger, with their tasks."""
    plan = plan_of(record, start)
    for event in (*record.all("selection", run=start.hash), *observations(record, start)):
        shard = 0 if event.kind == "selection" else event.data.get("shard")
        yield event, [task for task in plan if shard in (None, task.shard)]


class Exposure:
    """When each task's result first stood in the ledger."""

    def __init__(self, records: Mapping[str, Record]) -> None:
        self.records = records
        self._first: dict[str, Event] = {}
        for record in records.values():
            for start in record.all("start"):
                for event, tasks in measured(record, start):
                    for key in (key for task in tasks for key in _keys(task)):
                        if key not in self._first or event.time < self._first[key].time:
                            self._first[key] = event

    def first_seen(self, task: Planned) -> Event | None:
        return min(
            (self._first[key] for key in _keys(task) if key in self._first),
            key=lambda e: e.time,
            default=None,
        )

    def spent(self, name: str, tasks: Iterable[Planned], run: str | None = None) -> list[Planned]:
        """Those that are not fresh for a frozen entry, leaving aside what its run `run` itself has seen."""
        record = self.records[name]
        frozen_at = record.all("freeze")[0].time
        known = tuned_on(self.records, [name])
        for start in record.all("start"):
            if start.data["stage"] == "screen" and start.hash != run:
                known.add(plan_of(record, start))
        return [t for t in tasks if t in known or ((seen := self.first_seen(t)) and seen.time < frozen_at)]

    def double_use(self, name: str) -> list[Planned]:
        """Tasks that a confirmation took for fresh, and that the ledger now shows were not."""
        record = self.records[name]
        result = record.last("result", stage="confirm", replicate=False)
        if not result or "reused" in result.data["labels"]:
            return []
        start = record.by_hash(result.data["run"])
        return self.spent(name, {task: None for _, tasks in measured(record, start) for task in tasks})
