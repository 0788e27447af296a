"""What of an entry may be published: all that checks it, but no unspent task and no text of a private set."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property

from editledger.experiments.edit.evidence import guardrails_of
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.edit.tasks import guardrail_tasks, tasks_of_run
from editledger.experiments.privacy import Privacy
from editledger.experiments.registry import frozen_entry
from editledger.formats.tasks import Task
from editledger.pages.evidence import Copy
from editledger.record.audit import UNREADABLE
from editledger.record.events import Event, Failure, Import, Measurement, Pretest, Result, Shard, Start, Tuning
from editledger.record.files import Json, json_lines
from editledger.record.log import Record
from editledger.record.runs import Planned, guardrail_plan, plan_bytes, plan_of
from editledger.record.view import Run, View

_WITHHELD = "The message is not published, since it may tell of a private or unspent task."
_NUMBERS = ("task", "arm", "sample", "seed", "solved", "unsolved", "log_probs", "behaviours", "document")
"""The fields of a row that hold no text of a prompt or a reply."""


@dataclass(frozen=True)
class _Tasks:
    """What one run planned on its stage's tasks or on a guardrail's."""

    start: Start
    guardrail: str | None
    plan: list[Planned]
    events: list[Measurement]
    private: bool

    @cached_property
    def spent(self) -> list[Planned]:
        """An import brings outcomes for the whole plan, and so spends it, wherever the test then stops."""
        if any(isinstance(event, Import) for event in self.events):
            return self.plan
        shards = {event.shard if isinstance(event, Shard) else 0 for event in self.events}
        return [task for task in self.plan if task.shard in shards]

    def would_leak(self, message: str) -> bool:
        unspent = set(self.plan) - set(self.spent)
        named = (re.search(rf"(?<!\w){re.escape(task.id)}(?!\w)", message) for task in unspent if task.id in message)
        return self.private or (self.start.stage != "screen" and any(named))


class Disclosure:
    """An entry's view and files, as they may leave the workspace. What cannot be read stays behind."""

    def __init__(self, record: Record, privacy: Privacy) -> None:
        self._record, self._privacy = record, privacy

    def view(self, whole: View) -> View:
        runs = [self._run(run, start) for run, start in zip(whole.runs, self._record.all(Start), strict=True)]
        pretest = whole.pretest
        if pretest and self._private_tuning:
            pretest = pretest | {"worst": []}
        return replace(whole, runs=runs, pretest=pretest)

    @property
    def terms(self) -> object:
        """Changes whenever the same record would be published differently."""
        if not self._privacy.files:
            return None
        return [[own.private for own in self._tasks], [event.hash for event in self._private_tuning]]

    def files(self) -> dict[str, Copy]:
        """By their paths in the workspace. A list of tasks, which has none, is under its name on the site."""
        found: dict[str, Copy] = {}
        for event in self._record.events:
            with suppress(*UNREADABLE):
                if not self._quotes_a_secret(event):
                    found[event.path] = self._copy(event.path, self._record.workspace.path(event.path).read_bytes())
            if isinstance(event, Tuning) and event not in self._private_tuning:
                found |= self._whole(event, event.files)
        for own in self._tasks:
            found |= self._observations(own)
        with suppress(*UNREADABLE):
            for name, copy in self._materials():
                found[name] = copy
        return found

    def _run(self, run: Run, start: Start) -> Run:
        errors = [_WITHHELD if self._would_leak(start.hash, message) else message for message in run.errors]
        if not (self._privacy.files and self._is_private(start)):
            return replace(run, errors=errors)
        flips = [replace(flip, prompt="", reference=None, edit=None) for flip in run.flips]
        return replace(run, errors=errors, flips=flips, private=True)

    def _is_private(self, start: Start) -> bool:
        return all(own.private for own in self._tasks if own.start is start and not own.guardrail)

    def _would_leak(self, run: str, message: str) -> bool:
        parts = [own for own in self._tasks if own.start.hash == run]
        return not parts or any(own.would_leak(message) for own in parts)

    def _quotes_a_secret(self, event: Event) -> bool:
        if isinstance(event, Failure):
            return self._would_leak(event.run, event.message)
        return isinstance(event, Pretest) and event in self._private_tuning

    @cached_property
    def _private_tuning(self) -> list[Tuning]:
        return [event for event in self._record.all(Tuning) if self._privacy.was_read_by(event)]

    @cached_property
    def _tasks(self) -> list[_Tasks]:
        found = []
        for start in self._record.all(Start):
            by_guardrail: dict[str | None, list[Measurement]] = {None: []}
            for event in self._record.of_run(Measurement, start):
                by_guardrail.setdefault(getattr(event, "guardrail", None), []).append(event)
            for guardrail, events in by_guardrail.items():
                with suppress(*UNREADABLE):
                    plan = guardrail_plan(self._record, guardrail) if guardrail else plan_of(self._record, start)
                    private = self._privacy.covers(self._file_of(start, guardrail), plan)
                    found.append(_Tasks(start, guardrail, plan, events, private))
        return found

    def _file_of(self, start: Start, guardrail: str | None) -> str | None:
        tables = self._record.frozen.entry.get("guardrail" if guardrail else "stage") or ()
        return next((own["tasks"] for own in tables if own["name"] == (guardrail or start.stage)), None)

    def _copy(self, path: str, data: bytes, remark: str = "") -> Copy:
        folder, name = path.split("/")[-2:]
        return Copy(f"raw/{folder}/{name}", data, remark)

    def _is_data(self, path: str) -> bool:
        return bool(re.fullmatch(rf"{re.escape(self._record.folder)}/observations/[^/\\]+\.jsonl?", path))

    def _whole(self, event: Event, paths: Iterable[str]) -> dict[str, Copy]:
        found = {}
        for path in filter(self._is_data, paths):
            with suppress(*UNREADABLE):
                found[path] = self._copy(path, self._record.file(event, path).read_bytes())
        return found

    def _observations(self, own: _Tasks) -> dict[str, Copy]:
        found = {}
        plan = own.start.plan
        if not own.guardrail and len(own.spent) == len(own.plan):
            found = self._whole(own.start, [plan])
        elif not own.guardrail and own.spent and self._is_data(plan):
            found[plan] = self._copy(plan, plan_bytes(own.spent), "only the tasks that were spent")
        for event in own.events:
            if not own.private:
                found |= self._whole(event, event.files)
            elif self._is_data(event.rows):
                with suppress(*UNREADABLE):
                    rows = self._record.rows(event, event.rows)
                    numbers = json_lines({key: row[key] for key in _NUMBERS if key in row} for row in rows)
                    found[event.rows] = self._copy(event.rows, numbers, "a private set, so without its replies")
        return found

    def _materials(self) -> Iterator[tuple[str, Copy]]:
        if not self._tasks:
            return
        entry = frozen_entry(self._record)
        if isinstance(entry, EditEntry):
            yield from self._spent_tasks(entry)
        elif self._record.all(Result) and not any(own.private for own in self._tasks):
            freeze = self._record.frozen
            for path, snapshot in freeze.materials.items():  # a finished assay has measured all of its items
                if path not in self._privacy.files:
                    data = self._record.file(freeze, snapshot).read_bytes()
                    yield snapshot, self._copy(snapshot, data, f"{path}, as it was frozen")

    def _spent_tasks(self, entry: EditEntry) -> Iterator[tuple[str, Copy]]:
        lists: dict[str, dict[str, Task]] = {}
        for own in self._tasks:
            if own.private or not own.spent:
                continue
            if own.guardrail:
                name = f"guardrail-{own.guardrail}"
                read = guardrail_tasks(self._record, guardrails_of(self._record, entry)[own.guardrail])
                tasks = {task.id: task for task in read}
            else:
                name = own.start.stage
                tasks = tasks_of_run(self._record, entry.stage_named(name), own.start)
            lists.setdefault(name, {}).update({task.id: tasks[task.id] for task in own.spent})
        for name, tasks in lists.items():
            path = f"tasks/{name}.jsonl"
            yield path, Copy(path, json_lines(map(_as_row, tasks.values())), "the tasks that were spent")


def _as_row(task: Task) -> Json:
    row = {own.name: getattr(task, own.name) for own in fields(task) if getattr(task, own.name)}
    return row | {"correct": task.correct} if task.choices else row
