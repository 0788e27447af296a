"""An entry's record: immutable files, each of which names what came before it."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import msgspec

from editledger.errors import BadInput, CheckFailed
from editledger.record import format1
from editledger.record.events import EVENT_TYPES, Event, Freeze, Header, Pretest, RunEvent, Start, Tuning, Withdrawal
from editledger.record.files import Json, json_bytes, sha256, write_atomic
from editledger.record.workspace import Workspace

FORMAT = 2
_FILE = re.compile(r"(\d{4,})-([a-z]+)-([0-9a-f]{16})\.json")

E = TypeVar("E", bound=Event)
R = TypeVar("R", bound=RunEvent)
EventTypes = Collection[type[Event]]


class Record:
    """The events of one entry, oldest first. With `only`, no others are read."""

    def __init__(self, workspace: Workspace, name: str, only: EventTypes = (Event,)) -> None:
        self.workspace = workspace
        self.name = name
        self.folder = f"ledger/{name}"
        self.events: list[Event] = []
        self.damage: list[str] = []
        self._only = tuple(only)
        self._numbers: dict[str, int] = {}
        self.refresh()

    def refresh(self) -> None:
        # Plain strings: with a thousand entries, pathlib would be most of `list`.
        folder = f"{self.workspace.root}/{self.folder}/record"
        if os.path.islink(folder):  # noqa: PTH114
            self.damage.append(f"{self.folder}/record is a link")
            return
        try:
            files = [file for file in os.scandir(folder) if not file.name.startswith(".")]
        except FileNotFoundError:
            return
        for file in files:
            path = f"{self.folder}/record/{file.name}"
            if path in self._numbers:
                continue
            match = _FILE.fullmatch(file.name)
            self._numbers[path] = int(match[1]) if match else 0
            if not match or not file.is_file(follow_symlinks=False):
                self.damage.append(f"{path} is not an event")
            elif match[2] not in EVENT_TYPES or issubclass(EVENT_TYPES[match[2]], self._only):
                with open(file.path, "rb") as stream:  # noqa: PTH123
                    self._read(stream.read(), path, match[2], match[3])
        self.events.sort(key=lambda event: (self._numbers[event.path], event.time))

    def _read(self, raw: bytes, path: str, kind: str, hash_start: str) -> None:
        digest = sha256(raw)
        if not digest.startswith(hash_start):
            self.damage.append(f"{path} has changed since it was written")
            return
        try:
            tasks_only = kind == Pretest.kind and not {Event, Pretest} & {*self._only}
            event = _decoded(raw, digest, path, tasks_only=tasks_only)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, msgspec.MsgspecError):
            self.damage.append(f"{path} is not an event")
            return
        if (event.header.entry, event.kind) == (self.name, kind):
            self.events.append(event)
        else:
            self.damage.append(f"{path} is really a {event.kind} event of the entry {event.header.entry!r}")

    @property
    def event_files(self) -> Collection[str]:
        """Of every kind, read or not. Each name holds the start of its hash."""
        return self._numbers.keys()

    @property
    def freeze(self) -> Freeze | None:
        return self.last(Freeze)

    @property
    def frozen(self) -> Freeze:
        """The freeze of an entry that must have one."""
        freeze = self.freeze
        if not freeze:
            raise BadInput(f"{self.name} is not frozen. Run `editledger freeze {self.name}` first.")
        return freeze

    @property
    def withdrawn(self) -> bool:
        return self.last(Withdrawal) is not None

    def all(self, event_type: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, event_type)]

    def last(self, event_type: type[E]) -> E | None:
        return next(reversed(self.all(event_type)), None)

    def of_run(self, event_type: type[R], start: Start) -> list[R]:
        return [event for event in self.all(event_type) if event.run == start.hash]

    def by_hash(self, event_type: type[E], digest: str) -> E:
        for event in self.all(event_type):
            if event.hash == digest:
                return event
        raise CheckFailed(f"{self.folder}/record has lost the event {digest[:16]}. Restore it with git.")

    def require_intact(self) -> None:
        if self.damage:
            raise CheckFailed(f"{self.damage[0]}. Restore it, for instance with git.")

    def store(self, stem: str, suffix: str, data: bytes) -> tuple[str, str]:
        """Save raw observations, for an event to name. Returns their path and hash. Nothing is written over."""
        digest = sha256(data)
        relative = f"{self.folder}/observations/{stem}-{digest[:12]}{suffix}"
        write_atomic(self.workspace.path(relative), data)
        return relative, digest

    def file(self, event: Event, relative: str) -> Path:
        """One of an event's files, checked against its hash."""
        if relative not in event.files:
            raise CheckFailed(f"{event.path} has no hash for {relative}.")
        return self.workspace.checked(relative, event.files[relative])

    def rows(self, event: Event, relative: str) -> list[Json]:
        lines = self.file(event, relative).read_bytes().splitlines()
        return list(json.loads(b"[%b]" % b",".join(lines)))

    def append(self, event: E, files: Mapping[str, str] | None = None, depends: Iterable[Event] = ()) -> E:
        """Returns the event as a later reader will find it."""
        with self.workspace.lock():
            self.refresh()
            self.require_intact()
            followed = {parent for earlier in self.events for parent in earlier.header.parents}
            fields = {
                "format": FORMAT,
                "entry": self.name,
                "kind": event.kind,
                "time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
                "parents": [earlier.hash for earlier in self.events if earlier.hash not in followed],
                "depends": {other.hash: other.header.entry for other in depends},
                "files": dict(files or {}),
                "data": event.as_json(),
            }
            raw = json_bytes(fields)
            digest = sha256(raw)
            number = max(self._numbers.values(), default=0) + 1
            path = f"{self.folder}/record/{number:04d}-{event.kind}-{digest[:16]}.json"
            _decoded(raw, digest, path)  # an event that cannot be read back would damage the record for good
            write_atomic(self.workspace.path(path), raw)
            self.refresh()
        return self.by_hash(type(event), digest)


Ledger = Mapping[str, Record]
"""Every entry's record, by name."""


def records(workspace: Workspace, only: EventTypes = (Event,)) -> dict[str, Record]:
    return {name: Record(workspace, name, only) for name in workspace.names()}


class _PretestTasks(Tuning, frozen=True, kw_only=True):
    """What a pre-test read, without its tables, which are most of a ledger's bytes."""

    kind = Pretest.kind


def _decoded(raw: bytes, digest: str, path: str, *, tasks_only: bool = False) -> Event:
    if tasks_only:
        parts = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
        tasks = msgspec.json.decode(parts.pop("data"), type=_PretestTasks).tasks
        fields = {name: msgspec.json.decode(part) for name, part in parts.items()}
    else:
        fields = json.loads(raw)
    if fields["format"] > FORMAT:
        raise BadInput(f"{path} was written by a newer editledger. Upgrade to read this ledger.")
    header = msgspec.convert(fields | {"hash": digest, "path": path}, Header)
    if tasks_only:
        return _PretestTasks(header=header, tasks=tasks)
    data = fields["data"]
    if fields["format"] == 1:
        data = format1.upgraded(fields["kind"], data, list(header.files))
    return msgspec.convert(data | {"header": header}, EVENT_TYPES[fields["kind"]], dec_hook=_from_text)


def _from_text(wanted: type, text: str) -> object:
    return wanted(text)
