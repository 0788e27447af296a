"""A harness's files: found and frozen with the entry, and run as they were frozen."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from editledger.errors import BadInput, CheckFailed
from editledger.execution.harness import write_files
from editledger.record.files import sha256_file
from editledger.record.log import Record
from editledger.record.workspace import Workspace
from editledger.schema.stage import Harness

_SCRIPT_BYTES = 1 << 24
"""A larger file that a command names is no script, and is neither frozen nor sent."""
_SCRIPTS = (".py", ".sh", ".bash", ".js", ".mjs", ".ts", ".rb", ".pl", ".r")
_WORD = re.compile(r"[\w./-]{1,200}")


def files_of(workspace: Workspace, harness: Harness) -> list[str]:
    """Those in `files`, those that the command names, and the scripts that any script among them names or imports."""
    found = [workspace.material(name).relative_to(workspace.root).as_posix() for name in harness.files]
    named = [*harness.command, *(word.partition("=")[2] for word in harness.command)]
    found += filter(None, (_small_file(workspace, word) for word in named))
    found += _scripts_in(workspace, " ".join(harness.command), Path())
    found = list(dict.fromkeys(found))
    for name in found:
        if name.lower().endswith(_SCRIPTS):
            text = workspace.path(name).read_text("utf-8", errors="replace")
            found += [script for script in _scripts_in(workspace, text, Path(name).parent) if script not in found]
    return found


def _scripts_in(workspace: Workspace, text: str, folder: Path) -> list[str]:
    names = []
    for word in dict.fromkeys(_WORD.findall(text)):
        module = word.strip("./").replace(".", "/")
        written = [word.lstrip("/")] if word.lower().endswith(_SCRIPTS) else []
        written += [f"{module}.py", f"{module}/__init__.py", f"{module}/__main__.py"]
        names += [str(start / name) for start in (folder, Path()) for name in written]
    there = [name for name in dict.fromkeys(names) if os.path.lexists(f"{workspace.root}/{name}")]
    return list(dict.fromkeys(filter(None, (_small_file(workspace, name) for name in there))))


def _small_file(workspace: Workspace, word: str) -> str | None:
    with suppress(BadInput, OSError, ValueError):  # most words are not files of the workspace
        file = workspace.path(word)
        if file.is_file() and file.stat().st_size < _SCRIPT_BYTES:
            return file.resolve().relative_to(workspace.root).as_posix()
    return None


def foreign_scripts(workspace: Workspace, harness: Harness) -> dict[str, str]:
    """A script outside the workspace is not copied, but it is pinned by its hash."""
    scripts = [word for word in harness.command if word.lower().endswith(_SCRIPTS) and not _small_file(workspace, word)]
    paths = [workspace.root / word for word in scripts]
    return {path.name: sha256_file(path) for path in paths if os.path.isfile(path)}  # noqa: PTH113


def frozen_files(record: Record, stage: str, harness: Harness) -> dict[str, bytes]:
    freeze, workspace = record.frozen, record.workspace
    if freeze.harness_files is None:
        return {name: workspace.path(name).read_bytes() for name in files_of(workspace, harness)}
    for name, digest in foreign_scripts(workspace, harness).items():
        if freeze.foreign_scripts.get(name) != digest:
            raise CheckFailed(
                f"The harness's {name} has changed since {record.name} was frozen. "
                f"Restore it, or start a new entry with `--from {record.name}`."
            )
    return {name: record.file(freeze, kept).read_bytes() for name, kept in freeze.harness_files[stage].items()}


def from_the_root(workspace: Workspace, harness: Harness, files: dict[str, bytes]) -> Harness:
    """With a frozen file's absolute path made relative, so that it is found wherever the command runs."""
    absolute = {str(workspace.root / name): f"./{name}" for name in files}
    return harness.model_copy(update={"command": [absolute.get(word, word) for word in harness.command]})


@contextmanager
def home_for(workspace: Workspace, files: dict[str, bytes]) -> Iterator[Path]:
    """The workspace's root. If a frozen file has changed there, a folder of links to it that holds the frozen files."""
    if all((workspace.root / name).is_file() and (workspace.root / name).read_bytes() == files[name] for name in files):
        yield workspace.root
        return
    with TemporaryDirectory(prefix="editledger-", ignore_cleanup_errors=True) as scratch:
        home = Path(scratch)
        write_files(home, files)
        for folder in {parent for name in files for parent in Path(name).parents}:
            for live in (workspace.root / folder).glob("*"):
                if live.name != "__pycache__" and not (home / folder / live.name).exists():
                    (home / folder / live.name).symlink_to(live)
        yield home
