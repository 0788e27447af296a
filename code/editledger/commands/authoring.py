"""init, new, note and withdraw: what an author writes."""

import getpass
import os
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from msgspec.structs import replace

from editledger.errors import BadInput
from editledger.experiments.programme import Programme
from editledger.experiments.registry import frozen_kind
from editledger.formats.tables import read_text
from editledger.formats.toml import load_toml
from editledger.record.events import Freeze, Inherit, Note, Search, Sweep, Tuning, Withdrawal
from editledger.record.files import write_atomic
from editledger.record.log import Record
from editledger.record.redaction import without_secrets
from editledger.record.status import Status
from editledger.record.workspace import BUILD_SCRIPT, NAME, Where, Workspace

TEMPLATES = Path(__file__).parents[1] / "templates"


@dataclass(frozen=True)
class Created:
    """A new draft."""

    name: str
    folder: str
    materials: list[str]
    """Those that the template brought."""
    next: str


def init(folder: Where = ".") -> Path:
    """Make a workspace, or complete one. Returns its root."""
    workspace = Workspace.create(folder)
    if not os.path.lexists(workspace.root / "AGENTS.md"):
        write_atomic(workspace.root / "AGENTS.md", (TEMPLATES / "AGENTS.md").read_bytes())
    return workspace.root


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
    template = template or "writer-subspace"
    if template not in templates():
        raise BadInput(f"There is no template {template!r}. Choose from: {', '.join(templates())}.")
    parent = Record(place, place.entry_name(source)) if source else None
    origin = place.path(parent.folder) if parent else TEMPLATES / template
    load_toml(origin / "entry.toml")  # its errors name the line, and tomlkit's would be a traceback
    sequel = frozen_kind(parent).draft_from(parent) if parent and parent.freeze else None
    document: Any = tomlkit.parse(sequel.text if sequel else read_text(origin / "entry.toml"))
    document["author"] = author or os.environ.get("EDITLEDGER_AUTHOR") or getpass.getuser()
    base = document.setdefault("base", {})
    if model:
        local = Path(model)  # an entry's paths start from the root, and this one from the shell's folder
        base["model"] = os.path.relpath(local, place.root) if local.is_dir() and not local.is_absolute() else model
        base.pop("revision", None)
    if parent and parent.freeze:
        document["builds_on"] = [parent.name]
    if "edit" in document:
        _onto_the_programme(Programme(place), document, None if model else parent, own_model=bool(model or parent))

    text = tomlkit.dumps(document)
    code = {path.name: path.read_bytes() for path in origin.glob("*.py") if not path.is_symlink()}
    with place.lock():
        taken = [other for other in place.names() if other.casefold() == name.casefold()]
        if taken:
            raise BadInput(f"There is an entry named {taken[0]} already.")
        brought = [] if parent else _bring_materials(place, text)
        for relative, data in sequel.materials.items() if sequel else ():
            if not place.path(relative).exists():
                write_atomic(place.path(relative), data)
                brought.append(relative)
        _write_folder(place, name, code | {"entry.toml": text.encode(), "build.sh": BUILD_SCRIPT})
        if parent and not parent.freeze:
            _inherit(Record(place, name), parent)
    return Created(name, f"ledger/{name}", brought, f"editledger freeze {name}")


def _onto_the_programme(programme: Programme, document: Any, parent: Record | None, *, own_model: bool) -> None:
    """Give a draft edit the policy's sets and the current champion, without which it could not be promoted."""
    import tomlkit

    policy, base = programme.policy, document["base"]
    if not own_model:
        base.update({key: value for key, value in policy.base.items() if value is not None})
    if any(policy.sets.values()):
        written = {stage.get("name"): stage for stage in document.get("stage", ())}
        stages = tomlkit.aot()
        for name, sets in policy.sets.items():
            stage = written.get(name)
            if sets and (not stage or stage.get("set") not in sets):
                stage = {"name": name, "set": sets[-1]}
            if stage:
                stages.append(stage)
        document["stage"] = stages
    digest = parent.freeze.base["sha256"] if parent and parent.freeze else _champions_base(programme, base)
    generation, _ = programme.reigning(digest)
    if document["edit"].get("recipe") == "checkpoint":  # a whole model stacks on nothing
        generation = 0
    if generation or "generation" in base:
        base["generation"] = generation


def _champions_base(programme: Programme, base: Any) -> str:
    """The hash of a base that has champions, known by its name so that no model is read."""
    model = str(base.get("model", ""))
    for (digest, _), [promotion, *_] in programme.promotions.items():
        freeze = Record(programme.workspace, promotion.header.entry, [Freeze]).frozen
        theirs = freeze.entry["base"]
        name = PureWindowsPath(model).name if freeze.base["absolute"] else model
        if (name, base.get("quantize")) == (theirs["model"], theirs["quantize"]):
            return digest
    return ""


def _write_folder(workspace: Workspace, name: str, files: dict[str, bytes]) -> None:
    """The entry appears whole or not at all."""
    folder = workspace.path(f"ledger/{name}")
    if folder.exists():  # what git left of another branch's entry
        (folder / ".lock").unlink(missing_ok=True)
        shutil.rmtree(folder / "__pycache__", ignore_errors=True)
        if any(folder.iterdir()):
            raise BadInput(f"The folder ledger/{name} holds no entry, but is not empty. Move it, or use another name.")
        folder.rmdir()
    partial = workspace.path(f"ledger/.{secrets.token_hex(8)}.partial")
    try:
        for file, data in files.items():
            write_atomic(partial / file, data)
        (partial / "build.sh").chmod(0o755)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _inherit(record: Record, draft: Record) -> None:
    """A draft may be deleted, so its copy keeps for itself what it was tuned on and how many variants were tried."""
    tasks = sorted({task for event in draft.all(Tuning) for task in event.tasks})
    if tasks:
        record.append(Inherit(draft=draft.name, tasks=tasks))
    for sweep in draft.all(Sweep):
        record.append(Sweep(variants=sweep.variants, tasks=[]))
    for batch in draft.all(Search):
        record.append(replace(batch, tasks=[], transcripts=None, written=None))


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
) -> Status:
    """Add a dated remark. It changes nothing that was frozen or measured."""
    record = _record(workspace, entry, text)
    record.append(Note(text=without_secrets(text), author=author, correction=correction))
    return Programme(record.workspace).status(record)


def withdraw(entry: str, reason: str, *, workspace: Where = ".") -> Status:
    """Abandon an entry. It stays in the ledger with all that it recorded."""
    record = _record(workspace, entry, reason)
    with record.workspace.lock(record.folder, f"Another process is working on {record.name}."):
        record.refresh()
        if not record.withdrawn:
            record.append(Withdrawal(text=without_secrets(reason)))
    return Programme(record.workspace).status(record)


def _record(workspace: Where, entry: str, text: str) -> Record:
    place = Workspace.find(workspace)
    if not text.strip():
        raise BadInput("The text is empty. Say what a later reader should know.")
    return Record(place, place.entry_name(entry))
