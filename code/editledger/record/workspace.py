"""The four data folders, and the rule that no path leaves them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from editledger.errors import BadInput, CheckFailed, suggest
from editledger.record.files import sha256, sha256_file, write_atomic

Where = str | os.PathLike[str]
NAME = re.compile(r"\w[\w.-]{0,79}")

# Hashes cover bytes, so git must not convert line ends. Weights are rebuilt, not committed.
_GIT = {
    "ledger": ".lock\n.*.partial\n__pycache__/\n",
    "materials": ".*.partial\n",
    "edits": ".*.partial\n*.safetensors\n",
    "controls": ".*.partial\n*.safetensors\n",
}


def inside(root: Path, relative: str) -> Path:
    """The path, unless it or a link on the way leads out of the root."""
    path = root / relative
    if not path.resolve().is_relative_to(root.resolve()):
        raise BadInput(f"{relative} leads outside {root}. Move or copy it inside.")
    return path


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def create(cls, where: Where) -> "Workspace":
        workspace = cls(Path(where).resolve())
        if any(folder.name == "ledger" and (folder / ".gitattributes").exists() for folder in workspace.root.parents):
            raise BadInput(f"{where} lies inside another workspace's ledger. Make the workspace elsewhere.")
        for folder, ignored in _GIT.items():
            for name, text in ((".gitignore", ignored), (".gitattributes", "* -text\n")):
                if not (path := workspace.path(f"{folder}/{name}")).exists():
                    write_atomic(path, text.encode())
        return workspace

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
            return sorted(f.name for f in folders if f.is_dir(follow_symlinks=False) and NAME.fullmatch(f.name))

    def entry_name(self, written: str) -> str:
        """The name of an entry that exists. A shell's completion of its folder will do."""
        name = Path(written.removesuffix("entry.toml") if written.endswith("/entry.toml") else written).name
        folder = self.root / "ledger" / name
        if not NAME.fullmatch(name) or not folder.is_dir() or folder.is_symlink():
            raise BadInput(f"There is no entry {written!r}. {suggest(name, self.names())}")
        return name

    def material(self, relative: str) -> Path:
        path = self.path(relative)
        if not path.is_file():
            beside = {*path.parent.glob("[!.]*.*"), *(self.root / "materials").glob("[!.]*.*")}
            known = sorted(file.relative_to(self.root).as_posix() for file in beside)
            raise BadInput(f"There is no file {relative} in the workspace. {suggest(relative, known)}")
        return path

    def snapshot(self, data: bytes, suffix: str) -> tuple[str, str]:
        """Keep bytes under their own hash. Returns the path from the root, and the hash."""
        digest = sha256(data)
        relative = f"materials/frozen/{digest[:32]}{suffix.lower()}"
        path = self.path(relative)
        if not path.exists() or sha256_file(path) != digest:
            write_atomic(path, data)
        return relative, digest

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
            raise BadInput(busy) from None
        try:
            yield
        finally:
            lock.release()


def _has_ledger(folder: Path) -> bool:
    return (folder / "ledger").is_dir() and (folder / "materials").is_dir()
