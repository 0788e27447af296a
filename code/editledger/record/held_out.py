"""Held-out accounting: which tasks were tuned on or seen, and when."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from operator import mul

from editledger.errors import LedgerError
from editledger.formats.content import fingerprint
from editledger.record.events import Failure, Freeze, Import, Measurement, Result, Selection, Shard, Start, Tuning
from editledger.record.log import Ledger, Record
from editledger.record.runs import Planned, ending, plan_of, read_plan, results, starts
from editledger.record.status import spec_of

HELD_OUT_EVENTS = (Tuning, Freeze, Start, Measurement, Result, Failure)
_PROPER_NAME = re.compile(r"(?=.*[^\W\d_]).{12,}")
"""An id such as django__django-11099 names one task wherever it stands. One such as 7 or q12 does not."""
NEAR_DUPLICATE = 0.9
_NEVER = "9999"
_DAMAGED = (LedgerError, TypeError, ValueError)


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
    known = set(found)
    for name in found:
        freeze = ledger[name].freeze if name in ledger else None
        if freeze:
            found += [parent for parent in freeze.parents if parent not in known]
            known.update(freeze.parents)
    return [name for name in found if name in ledger]


def family(ledger: Ledger, name: str) -> list[str]:
    return families(ledger)[name]


def families(ledger: Ledger) -> dict[str, list[str]]:
    """For each frozen entry: itself, its near-duplicates, theirs and so on, in the order of their freezes."""
    freezes = {other: record.freeze for other, record in ledger.items() if record.freeze}
    related: dict[str, list[str]] = {other: [] for other in freezes}
    for other, freeze in freezes.items():
        for near in freeze.near_duplicates:
            if near["entry"] in related:
                related[other].append(near["entry"])
                related[near["entry"]].append(other)
    # A freeze cannot know of those on other branches. Only entries that advanced matter, and they are few.
    advanced = [name for name in freezes if freezes[name].sketch and _has_advanced(ledger[name])]
    for one, other in combinations(advanced, 2):
        same_base = freezes[one].base["sha256"] == freezes[other].base["sha256"]
        if same_base and rough_cosine(freezes[one].sketch, freezes[other].sketch) >= NEAR_DUPLICATE:
            related[one].append(other)
            related[other].append(one)
    found: dict[str, list[str]] = {}
    for name in freezes:
        members, unvisited = set(), [] if name in found else [name]
        while unvisited:
            member = unvisited.pop()
            if member not in members:
                members.add(member)
                unvisited += related[member]
        found |= dict.fromkeys(members, sorted(members, key=lambda member: freezes[member].time))
    return found


def _has_advanced(record: Record) -> bool:
    return any(result.verdict == "advances" for result in record.all(Result))


def rough_cosine(one: Sequence[int], other: Sequence[int]) -> float:
    """Of two edits, from their sketches."""
    return float(sum(map(mul, one, other))) / 1e6  # a sketch has length 1,000


def read_by(events: Iterable[Tuning]) -> TaskSet:
    return TaskSet(map(_as_read, {task for event in events for task in event.tasks}))


def _as_read(recorded: str) -> Planned:
    name, _, content = recorded.rpartition("\t")
    return Planned(name, content)


def tuned_on(ledger: Ledger, names: Iterable[str]) -> TaskSet:
    """Everything that these entries or their ancestors were ever fitted, swept or pre-tested on."""
    return read_by(event for name in lineage(ledger, names) for event in ledger[name].all(Tuning))


@dataclass(frozen=True)
class _Part:
    """An event that put results in the ledger, and the part of a plan that they are of."""

    record: Record
    event: Measurement
    owner: Start | Freeze
    plan: str
    shard: int | None
    """None for the whole plan."""

    @property
    def key(self) -> tuple[str | None, int | None]:
        return self.owner.files.get(self.plan), self.shard

    @property
    def tasks(self) -> list[Planned]:
        return [task for task in read_plan(self.record, self.owner, self.plan) if self.shard in (None, task.shard)]


def _parts(record: Record, run: Start | None = None) -> Iterator[_Part]:
    for start in [run] if run else record.all(Start):
        for event in record.of_run(Measurement, start):
            shard = event.shard if isinstance(event, Shard) else None
            if isinstance(event, Shard | Import) and event.guardrail:
                yield _Part(record, event, record.frozen, record.frozen.guardrails[event.guardrail]["plan"], shard)
            else:
                yield _Part(record, event, start, start.plan, 0 if isinstance(event, Selection) else shard)


class HeldOut:
    """Says which tasks are fresh. Nothing else in the package decides that."""

    def __init__(self, ledger: Ledger, *, lenient: bool = False) -> None:
        """If `lenient`, a damaged run is passed over. That will do for a report, and never for a plan."""
        self._ledger = ledger
        self._families = families(ledger)
        self._first_seen: dict[str, str] = {}
        """When each mark first stood in the ledger."""
        parts = [part for record in ledger.values() for part in _parts(record)]
        done: set[object] = set()  # most entries share their screen's plan, and their guardrails'
        for part in sorted(parts, key=lambda part: part.event.time):
            if part.key not in done:
                with suppress(*(_DAMAGED if lenient else ())):
                    for mark in (mark for task in part.tasks for mark in _marks(task)):
                        self._first_seen.setdefault(mark, part.event.time)
                    done.add(part.key)

    def _spent(self, tasks: Iterable[Planned], known: TaskSet, before: str) -> list[Planned]:
        def seen(task: Planned) -> bool:
            return any(self._first_seen.get(sign, _NEVER) < before for sign in _signs(task))

        return [task for task in tasks if task in known or seen(task)]

    def spent_for(self, name: str, tasks: Iterable[Planned], run: Start | None = None) -> list[Planned]:
        """Those that are not fresh for a frozen entry: now, or when `run` began."""
        record = self._ledger[name]
        relatives = self._families[name] if record.frozen.rules > 1 else [name]
        earlier = [other for other in relatives if not run or self._ledger[other].frozen.time < run.time]
        known = tuned_on(self._ledger, earlier)
        for start in starts(record, "screen"):
            known.add(plan_of(record, start))
        if record.frozen.rules > 1:
            known.add(self._read_by_author(str(record.frozen.entry["author"]), record.frozen.time))
            for other in earlier:
                known.add(_seen_before(self._ledger[other], run, own=other == name))
        return self._spent(tasks, known, before=record.all(Freeze)[0].time)

    def _read_by_author(self, author: str, before: str) -> Iterable[Planned]:
        """Settings can be copied by hand, from a draft that no later entry names."""
        tunings = {name: record.all(Tuning) for name, record in self._ledger.items()}
        own = [name for name in tunings if tunings[name] and spec_of(self._ledger[name]).get("author") == author]
        return map(
            _as_read, {task for name in own for event in tunings[name] if event.time < before for task in event.tasks}
        )

    def spent_by_anyone(self, tasks: Iterable[Planned]) -> list[Planned]:
        """Those that any entry was measured or tuned on."""
        return self._spent(tasks, tuned_on(self._ledger, self._ledger), before=_NEVER)

    def spent_for_draft(
        self, author: str, names: Iterable[str], screen: Iterable[Planned], tasks: Iterable[Planned]
    ) -> list[Planned]:
        """Those that would not be fresh for an entry frozen now, with these as itself and its parents."""
        known = tuned_on(self._ledger, names)
        known.add([*screen, *self._read_by_author(author, _NEVER)])
        return self._spent(tasks, known, before=_NEVER)

    def double_use(self, name: str) -> list[Planned]:
        """Tasks that a confirmation took for fresh, and that the ledger now shows were not."""
        record = self._ledger[name]
        result = results(record).get("confirm")
        if not result or "reused" in result.labels:
            return []
        start = record.by_hash(Start, result.run)
        seen = {task for part in _parts(record, start) for task in part.tasks}
        return self.spent_for(name, [task for task in plan_of(record, start) if task in seen], start)


def _seen_before(record: Record, run: Start | None, *, own: bool) -> Iterator[Planned]:
    """Of an entry's `own` runs, only those count that ended as invalid."""
    runs = [start for start in record.all(Start) if not own or isinstance(ending(record, start), Failure)]
    seen = (part for start in runs for part in _parts(record, start))
    parts = {part.key: part for part in seen if not run or part.event.time < run.time}
    for part in parts.values():
        yield from part.tasks
