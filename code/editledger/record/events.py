"""An entry's record: immutable files, each of which names what came before it."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from editledger.errors import BadInput, CheckFailed
from editledger.record.files import Json, json_bytes, sha256, write_atomic
from editledger.record.workspace import Workspace

FORMAT = 1
_FILE = re.compile(r"(\d{4,})-([a-z]+)-([0-9a-f]{16})\.json")


@dataclass(frozen=True)
class Event:
    entry: str
    kind: str
    time: str
    """UTC, to the microsecond, so that times sort as text."""
    parents: list[str]
    """Hashes of the entry's latest events when this one was written."""
    depends: dict[str, str]
    """Hashes of other entries' events, each with its entry's name."""
    files: dict[str, str]
    """Paths from the workspace's root, with their SHA256."""
    data: Json
    hash: str = field(default="", compare=False)
    """SHA256 of the event's file, whose name repeats the start of it."""
    path: str = field(default="", compare=False)


class Record:
    """The events of one entry, oldest first. With `kinds`, only those are read."""

    def __init__(self, workspace: Workspace, name: str, kinds: Collection[str] | None = None) -> None:
        self.workspace = workspace
        self.name = name
        self.folder = f"ledger/{name}"
        self.events: list[Event] = []
        self.damage: list[str] = []
        self._kinds = kinds
        self._seen: dict[str, int] = {}
        self.refresh()

    def refresh(self) -> None:
        # Plain strings: with a thousand entries, pathlib would be most of `list`.
        folder = f"{self.workspace.root}/{self.folder}/record"
        if os.path.islink(folder):  # noqa: PTH114
            self.damage.append(f"{self.folder}/record is a link")
            return
        try:
            files = [f for f in os.scandir(folder) if f.name not in self._seen and f.name[0] != "."]
        except FileNotFoundError:
            return
        for file in files:
            match = _FILE.fullmatch(file.name)
            self._seen[file.name] = int(match[1]) if match else 0
            path = f"{self.folder}/record/{file.name}"
            if not match or not file.is_file(follow_symlinks=False):
                self.damage.append(f"{path} is not an event")
            elif self._kinds is None or match[2] in self._kinds:
                with open(file.path, "rb") as stream:  # noqa: PTH123
                    self._read(stream.read(), path, match[2], match[3])
        self.events.sort(key=lambda event: (self._seen[event.path.rpartition("/")[2]], event.time))

    def _read(self, raw: bytes, path: str, kind: str, stem: str) -> None:
        digest = sha256(raw)
        if not digest.startswith(stem):
            self.damage.append(f"{path} has changed since it was written")
            return
        try:
            fields = json.loads(raw)
            if fields.pop("format") > FORMAT:
                raise BadInput(f"{path} was written by a newer editledger. Upgrade to read this ledger.")
            event = Event(**fields, hash=digest, path=path)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            self.damage.append(f"{path} is not an event")
            return
        if (event.entry, event.kind) == (self.name, kind):
            self.events.append(event)
        else:
            self.damage.append(f"{path} is really a {event.kind} event of the entry {event.entry!r}")

    def all(self, kind: str, **where: object) -> list[Event]:
        return [e for e in self.events if e.kind == kind and all(e.data.get(k) == v for k, v in where.items())]

    def last(self, kind: str, **where: object) -> Event | None:
        return next(reversed(self.all(kind, **where)), None)

    def by_hash(self, digest: str) -> Event:
        for event in self.events:
            if event.hash == digest:
                return event
        raise CheckFailed(f"{self.folder}/record has lost the event {digest[:16]}. Restore it with git.")

    def intact(self) -> None:
        if self.damage:
            raise CheckFailed(f"{self.damage[0]}. Restore it, for instance with git.")

    def store(self, stem: str, suffix: str, data: bytes) -> dict[str, str]:
        """Save raw observations, for an event to name. Nothing is ever written over."""
        digest = sha256(data)
        relative = f"{self.folder}/observations/{stem}-{digest[:12]}{suffix}"
        write_atomic(self.workspace.path(relative), data)
        return {relative: digest}

    def file(self, event: Event) -> Path:
        """An event's first file, checked against its hash."""
        return self.workspace.checked(*next(iter(event.files.items())))

    def rows(self, event: Event) -> list[Json]:
        return list(json.loads(b"[%b]" % b",".join(self.file(event).read_bytes().splitlines())))

    def append(
        self, kind: str, data: Json, files: Mapping[str, str] | None = None, depends: Iterable[Event] = ()
    ) -> Event:
        with self.workspace.lock():
            self.refresh()
            self.intact()
            named = {parent for event in self.events for parent in event.parents}
            tips = [event.hash for event in self.events if event.hash not in named]
            fields = {
                "format": FORMAT,
                "entry": self.name,
                "kind": kind,
                "time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
                "parents": tips,
                "depends": {event.hash: event.entry for event in depends},
                "files": dict(files or {}),
                "data": data,
            }
            raw = json_bytes(fields)
            name = f"{max(self._seen.values(), default=0) + 1:04d}-{kind}-{sha256(raw)[:16]}.json"
            write_atomic(self.workspace.path(f"{self.folder}/record/{name}"), raw)
            self.refresh()
        return self.by_hash(sha256(raw))


def records(workspace: Workspace, kinds: Collection[str] | None = None) -> dict[str, Record]:
    return {name: Record(workspace, name, kinds) for name in workspace.names()}
