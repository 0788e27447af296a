"""The four data folders, and the rule that no path leaves them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from editledger.errors import BadInput, Busy, CheckFailed, suggest
from editledger.record.files import sha256, sha256_file, write_atomic

Where = str | os.PathLike[str]
NAME = re.compile(r"\w[\w.-]{0,79}")

_EVIDENCE = (
    "record/",
    "record/[!.]*",
    "observations/",
    "observations/[!.]*",
    "*.safetensors",
    "*.toml",
    "*.sh",
    "*.py",
)
# Weights are rebuilt, not committed. What an event hashes is committed, whatever the repository's root ignores.
_IGNORED = {
    "ledger": [
        ".lock",
        ".*.partial",
        "__pycache__/",
        "!/[!.]*/",
        "!/.policy/",
        *(f"!/*/{pattern}" for pattern in _EVIDENCE),
    ],
    "materials": [".*.partial", "!/frozen/", "!/frozen/[!.]*"],
    "edits": [".*.partial", "*.safetensors"],
    "controls": [".*.partial", "*.safetensors"],
}
_ATTRIBUTES = ["* -text"]
"""Hashes cover bytes, so git must not convert line ends."""

BUILD_SCRIPT = b"""#!/usr/bin/env bash
# Rebuild this entry's edit and controls, and compare them with the frozen hashes: bash build.sh [OUT_DIR]
set -euo pipefail
entry=$(cd "$(dirname "$0")" && pwd)
PATH="$PATH:$entry/../../.venv/bin"
exec editledger -C "$entry/../.." build "$(basename "$entry")" ${1:+--out "$1"}
"""


def inside(root: Path, relative: str) -> Path:
    """The path, unless it or a link on the way leads out of the root."""
    path = root / relative
    if not path.resolve().is_relative_to(root.resolve()):
        raise BadInput(f"{relative} leads outside {root}. Move or copy it inside.")
    return path


@dataclass(frozen=True)
class Workspace:
    """A folder that holds a ledger, its materials and its adapters."""

    root: Path

    @classmethod
    def create(cls, where: Where) -> "Workspace":
        workspace = cls(Path(where).resolve())
        if any(folder.name == "ledger" and (folder / ".gitattributes").exists() for folder in workspace.root.parents):
            raise BadInput(f"{where} lies inside another workspace's ledger. Make the workspace elsewhere.")
        workspace.instruct_git()
        return workspace

    def instruct_git(self) -> None:
        """Add whichever of our lines git's files lack. The user's own stay."""
        for folder, ignored in _IGNORED.items():
            for name, wanted in ((".gitignore", ignored), (".gitattributes", _ATTRIBUTES)):
                path = self.path(f"{folder}/{name}")
                lines = path.read_bytes().splitlines() if path.exists() else []
                lacking = [line.encode() for line in wanted if line.encode() not in lines]
                if lacking:
                    write_atomic(path, b"\n".join([*lines, *lacking, b""]))

    @classmethod
    def find(cls, where: Where) -> "Workspace":
        start = Path(where).resolve()
        if not start.is_dir():
            raise BadInput(f"There is no folder {where}.")
        for folder in (start, *start.parents):
            if (folder / "ledger" / ".gitattributes").exists() or (folder == start and _has_ledger(folder)):
                return cls(folder)
        raise BadInput(f"{start} is not in a workspace. Make one with `editledger init`, or name one with -C.")

    def path(self, relative: str) -> Path:
        return inside(self.root, relative)

    def names(self) -> list[str]:
        with os.scandir(self.path("ledger")) as folders:
            named = [f for f in folders if f.is_dir(follow_symlinks=False) and NAME.fullmatch(f.name)]
        return sorted(folder.name for folder in named if _holds_entry(folder.path))

    def entry_name(self, written: str) -> str:
        """The name of an entry that exists. A shell's completion of its folder will do."""
        name = Path(written.removesuffix("entry.toml") if written.endswith("/entry.toml") else written).name
        folder = self.root / "ledger" / name
        if not NAME.fullmatch(name) or not _holds_entry(str(folder)) or folder.is_symlink():
            raise BadInput(f"There is no entry {written!r}. {suggest(name, self.names())}")
        return name

    def material(self, relative: str) -> Path:
        path = self.path(relative)
        if not path.is_file():
            beside = {*path.parent.glob("[!.]*.*"), *(self.root / "materials").glob("[!.]*.*")}
            known = sorted(file.relative_to(self.root).as_posix() for file in beside)
            raise BadInput(f"There is no file {relative} in the workspace. {suggest(relative, known)}")
        return path

    def snapshot(self, data: bytes, name: str) -> tuple[str, str]:
        """Keep bytes under their own hash, with the endings of `name`. Returns the path from the root, and the hash."""
        digest = sha256(data)
        relative = self.snapshot_path(digest, name)
        path = self.path(relative)
        if not path.exists() or sha256_file(path) != digest:
            write_atomic(path, data)
        return relative, digest

    @staticmethod
    def snapshot_path(digest: str, name: str) -> str:
        endings = "".join(Path(name).suffixes).lower()
        return f"materials/frozen/{digest[:32]}{endings}"

    def differs(self, relative: str, digest: str) -> str | None:
        """How a file departs from its recorded hash, if it does."""
        try:
            path = self.path(relative)
        except BadInput:
            return f"{relative} leads outside the workspace"
        if not path.is_file():
            return f"{relative} is missing"
        return None if sha256_file(path) == digest else f"{relative} has changed since it was recorded"

    def checked(self, relative: str, digest: str) -> Path:
        if problem := self.differs(relative, digest):
            raise CheckFailed(f"{problem}. Restore it, for instance with git.")
        return self.root / relative

    @contextmanager
    def lock(self, folder: str = "ledger", busy: str | None = None) -> Iterator[None]:
        """Wait for a folder's lock or, if `busy` says why, refuse to. A killed holder frees it."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path(f"{folder}/.lock"), is_singleton=True)
        try:
            lock.acquire(blocking=busy is None)
        except Timeout:
            raise Busy(busy) from None
        try:
            yield
        finally:
            lock.release()


def _holds_entry(folder: str) -> bool:
    """Checking out another git branch leaves an entry's folder behind, with only its ignored files."""
    return os.path.lexists(f"{folder}/entry.toml") or os.path.lexists(f"{folder}/record")


def _has_ledger(folder: Path) -> bool:
    return (folder / "ledger").is_dir() and (folder / "materials").is_dir()
