"""init, new, note and withdraw: what an author writes."""

import getpass
import os
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from editledger.errors import BadInput, suggest
from editledger.formats.tables import read_text
from editledger.formats.toml import load_toml
from editledger.record.events import Record, records
from editledger.record.files import write_atomic
from editledger.record.workspace import NAME, Where, Workspace
from editledger.verdicts.standing import Standing, current_generation, standing

TEMPLATES = Path(__file__).parents[1] / "templates"
BUILD_SCRIPT = b"""#!/usr/bin/env bash
# Rebuild this entry's edit and controls, and compare them with the frozen hashes: bash build.sh [OUT_DIR]
set -euo pipefail
entry=$(cd "$(dirname "$0")" && pwd)
PATH="$PATH:$entry/../../.venv/bin"
exec editledger -C "$entry/../.." build "$(basename "$entry")" ${1:+--out "$1"}
"""


@dataclass(frozen=True)
class Created:
    name: str
    folder: str
    materials: list[str]
    """Those that the template brought."""
    next: str


def init(folder: Where = ".") -> Path:
    """Make a workspace, or complete one. Returns its root."""
    return Workspace.create(folder).root


def templates() -> list[str]:
    return sorted(path.parent.name for path in TEMPLATES.glob("*/entry.toml"))


def new(
    name: str,
    *,
    template: str | None = None,
    source: str | None = None,
    model: str | None = None,
    author: str | None = None,
    workspace: Where = ".",
) -> Created:
    """Start a draft from a template, or from the entry `source` on the current champion."""
    import tomlkit

    place = Workspace.find(workspace)
    if not NAME.fullmatch(name) or name == "references":
        raise BadInput(f"{name!r} cannot name an entry. Use up to 80 letters, digits, dots, dashes and underscores.")
    if template and source:
        raise BadInput("Start from a template or from an entry, not both.")
    if (template := template or "writer-subspace") not in templates():
        raise BadInput(f"There is no template {template!r}. {suggest(template, templates())}")
    origin = place.path(f"ledger/{place.entry_name(source)}") if source else TEMPLATES / template
    load_toml(origin / "entry.toml")
    document: Any = tomlkit.parse(read_text(origin / "entry.toml"))
    document["author"] = author or os.environ.get("EDITLEDGER_AUTHOR") or getpass.getuser()
    base = document.setdefault("base", {})
    if model:
        local = Path(model)  # an entry's paths start from the root, and this one from the shell's folder
        base["model"] = os.path.relpath(local, place.root) if local.is_dir() and not local.is_absolute() else model
        base.pop("revision", None)
    if source:
        document["builds_on"] = [origin.name]
        ledger = records(place, {"freeze", "promote", "withdraw"})
        if (frozen := ledger[origin.name].last("freeze")) and not model and "edit" in document:
            base["generation"] = current_generation(ledger.values(), frozen.data["base"]["sha256"])
        elif not frozen:
            document["builds_on"] = load_toml(origin / "entry.toml").get("builds_on", [])
    text = tomlkit.dumps(document)

    with place.lock():
        if taken := next((other for other in place.names() if other.casefold() == name.casefold()), None):
            raise BadInput(f"There is an entry named {taken} already.")
        brought = [] if source else _bring_materials(place, text)
        partial = place.path(f"ledger/.{secrets.token_hex(8)}.partial")
        try:
            own = {path.name: path.read_bytes() for path in origin.glob("*.py") if not path.is_symlink()}
            for file, data in (own | {"entry.toml": text.encode(), "build.sh": BUILD_SCRIPT}).items():
                write_atomic(partial / file, data)
            (partial / "build.sh").chmod(0o755)
            partial.rename(place.path(f"ledger/{name}"))
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        if source and not frozen:
            _inherit(Record(place, name), Record(place, origin.name))
    return Created(name, f"ledger/{name}", brought, f"editledger freeze {name}")


def _inherit(record: Record, draft: Record) -> None:
    """A draft may be deleted, so its copy keeps for itself what it was tuned on and how many variants were tried."""
    from editledger.verdicts.exposure import TUNING

    if tasks := sorted({task for event in draft.events if event.kind in TUNING for task in event.data["tasks"]}):
        record.append("inherit", {"from": draft.name, "tasks": tasks})
    for sweep in draft.all("sweep"):
        record.append("sweep", {"variants": sweep.data["variants"], "tasks": []})


def _bring_materials(workspace: Workspace, entry: str) -> list[str]:
    """Copy the packaged materials that a template names. A user's own file of the same name stays."""
    brought = []
    for material in sorted((TEMPLATES / "materials").iterdir()):
        relative = f"materials/{material.name}"
        if f'"{relative}"' in entry and not workspace.path(relative).exists():
            for file in material.iterdir() if material.is_dir() else [material]:
                write_atomic(workspace.path(file.relative_to(TEMPLATES).as_posix()), file.read_bytes())
            brought.append(relative)
    return brought


def note(
    entry: str, text: str, *, author: str | None = None, correction: bool = False, workspace: Where = "."
) -> Standing:
    """Add a dated remark. It changes nothing that was frozen or measured."""
    record = _record(workspace, entry, text)
    record.append("note", {"text": text, "author": author, "correction": correction})
    return standing(record)


def withdraw(entry: str, reason: str, *, workspace: Where = ".") -> Standing:
    """Abandon an entry. It stays in the ledger with all that it recorded."""
    record = _record(workspace, entry, reason)
    with record.workspace.lock(record.folder, f"Another process is working on {record.name}."):
        record.refresh()
        if not record.last("withdraw"):
            record.append("withdraw", {"text": reason})
    return standing(record)


def _record(workspace: Where, entry: str, text: str) -> Record:
    place = Workspace.find(workspace)
    if not text.strip():
        raise BadInput("The text is empty. Say what a later reader should know.")
    return Record(place, place.entry_name(entry))
