"""Held-out accounting: which tasks were tuned on or seen, and when."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from editledger.formats.content import fingerprint
from editledger.record.events import Freeze, Import, Measurement, Result, Selection, Shard, Start, Tuning
from editledger.record.log import Ledger, Record
from editledger.record.runs import Planned, guardrail_plan, plan_of, results, starts

HELD_OUT_EVENTS = (Tuning, Freeze, Start, Measurement, Result)
_PROPER_NAME = re.compile(r"(?=.*[^\W\d_]).{12,}")
"""An id such as django__django-11099 names one task wherever it stands. One such as 7 or q12 does not."""
_NEVER = "9999"


def _is_outside(task: Planned) -> bool:
    """Nothing is known of it but its id."""
    return task.content == _outside_content(task.id)


@lru_cache(1 << 16)
def _outside_content(name: str) -> str:
    return fingerprint("outside", name)


def _marks(task: Planned) -> list[str]:
    """What is remembered of a task that was seen."""
    if not task.source:  # it was read by a recipe, or recorded before sets were
        unseen = not task.content or _is_outside(task)
        return [f"bare {task.id}" if unseen else f"id {task.id}", *_texts(task)]
    marks = [f"{task.source}: {task.id}", *_texts(task)]
    if _PROPER_NAME.fullmatch(task.id):
        marks.append(f"id {task.id}")
    return marks


def _signs(task: Planned) -> list[str]:
    """The marks by which a task is recognised: what the model is shown, or its id within its own set."""
    signs = [f"{task.source}: {task.id}", f"bare {task.id}", *_texts(task)]
    return [*signs, f"id {task.id}"] if _is_outside(task) else signs


def _texts(task: Planned) -> list[str]:
    hashes = task.shown if _is_outside(task) else (task.content, *task.shown)
    return [f"text {digest}" for digest in hashes if digest]


class TaskSet:
    """Tasks, which are recognised again under another id, in another file or in another form."""

    def __init__(self, tasks: Iterable[Planned] = ()) -> None:
        self._marks: set[str] = set()
        self.add(tasks)

    def add(self, tasks: Iterable[Planned]) -> None:
        self._marks.update(mark for task in tasks for mark in _marks(task))

    def __contains__(self, task: Planned) -> bool:
        return not self._marks.isdisjoint(_signs(task))


def lineage(ledger: Ledger, names: Iterable[str]) -> list[str]:
    """These entries, those that they build or stack on, and so on back."""
    found = list(dict.fromkeys(names))
    for name in found:
        freeze = ledger[name].freeze if name in ledger else None
        if freeze:
            found += [parent for parent in freeze.parents if parent not in found]
    return [name for name in found if name in ledger]


def family(ledger: Ledger, name: str) -> list[str]:
    """A frozen entry, its near-duplicates, theirs and so on, in the order of their freezes."""
    freezes = {other: record.freeze for other, record in ledger.items() if record.freeze}
    related: dict[str, list[str]] = {other: [] for other in freezes}
    for other, freeze in freezes.items():
        for near in freeze.near_duplicates:
            if near["entry"] in related:
                related[other].append(near["entry"])
                related[near["entry"]].append(other)
    found = [name]
    for member in found:
        found += [other for other in dict.fromkeys(related[member]) if other not in found]
    return sorted(found, key=lambda member: freezes[member].time)


def read_by(events: Iterable[Tuning]) -> TaskSet:
    return TaskSet(_as_read(task) for event in events for task in event.tasks)


def _as_read(recorded: str) -> Planned:
    name, _, content = recorded.rpartition("\t")
    return Planned(name, content)


def tuned_on(ledger: Ledger, names: Iterable[str]) -> TaskSet:
    """Everything that these entries or their ancestors were ever fitted, swept or pre-tested on."""
    return read_by(event for name in lineage(ledger, names) for event in ledger[name].all(Tuning))


def measured(record: Record, start: Start) -> Iterator[tuple[Measurement, list[Planned]]]:
    """Each event that put results of this run in the ledger, with their tasks."""
    plans: dict[str | None, list[Planned]] = {None: plan_of(record, start)}
    for event in record.of_run(Measurement, start):
        guardrail = event.guardrail if isinstance(event, Shard | Import) else None
        if guardrail and guardrail not in plans:
            plans[guardrail] = guardrail_plan(record, guardrail)
        match event:
            case Selection():
                yield event, [task for task in plans[None] if task.shard == 0]
            case Shard():
                yield event, [task for task in plans[guardrail] if task.shard == event.shard]
            case _:
                yield event, plans[guardrail]


class HeldOut:
    """Says which tasks are fresh. Nothing else in the package decides that."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._first_seen: dict[str, str] = {}
        """When each mark first stood in the ledger."""
        first: dict[Planned, str] = {}  # most entries share their tasks
        for record in ledger.values():
            for start in record.all(Start):
                for event, tasks in measured(record, start):
                    for task in tasks:
                        first[task] = min(event.time, first.get(task, _NEVER))
        for task, time in first.items():
            for mark in _marks(task):
                self._first_seen[mark] = min(time, self._first_seen.get(mark, _NEVER))

    def _spent(self, tasks: Iterable[Planned], known: TaskSet, before: str) -> list[Planned]:
        def seen(task: Planned) -> bool:
            return any(self._first_seen.get(sign, _NEVER) < before for sign in _signs(task))

        return [task for task in tasks if task in known or seen(task)]

    def spent_for(self, name: str, tasks: Iterable[Planned], run: Start | None = None) -> list[Planned]:
        """Those that are not fresh for a frozen entry: now, or when `run` began."""
        record = self._ledger[name]
        relatives = family(self._ledger, name) if record.frozen.rules > 1 else [name]
        earlier = [other for other in relatives if not run or self._ledger[other].frozen.time < run.time]
        known = tuned_on(self._ledger, earlier)
        for start in starts(record, "screen"):
            known.add(plan_of(record, start))
        for other in earlier:
            if other != name:
                known.add(_seen_before(self._ledger[other], run))
        return self._spent(tasks, known, before=record.all(Freeze)[0].time)

    def spent_by_anyone(self, tasks: Iterable[Planned]) -> list[Planned]:
        """Those that any entry was measured or tuned on."""
        return self._spent(tasks, tuned_on(self._ledger, self._ledger), before=_NEVER)

    def spent_for_draft(
        self, names: Iterable[str], screen: Iterable[Planned], tasks: Iterable[Planned]
    ) -> list[Planned]:
        """Those that would not be fresh for an entry frozen now, with these as itself and its parents."""
        known = tuned_on(self._ledger, names)
        known.add(screen)
        return self._spent(tasks, known, before=_NEVER)

    def double_use(self, name: str) -> list[Planned]:
        """Tasks that a confirmation took for fresh, and that the ledger now shows were not."""
        record = self._ledger[name]
        result = results(record).get("confirm")
        if not result or "reused" in result.labels:
            return []
        start = record.by_hash(Start, result.run)
        seen = {task for _, tasks in measured(record, start) for task in tasks}
        return self.spent_for(name, [task for task in plan_of(record, start) if task in seen], start)


def _seen_before(record: Record, run: Start | None) -> Iterator[Planned]:
    for start in record.all(Start):
        for event, tasks in measured(record, start):
            if not run or event.time < run.time:
                yield from tasks
