"""From an entry to its kind of experiment. `list` comes through here, so a kind is imported only when it is needed."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any

from editledger import experiments
from editledger.errors import BadInput, CheckFailed, suggest
from editledger.formats.toml import load_toml, read_toml
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.policy import POLICY_FILE
from editledger.record.status import Status, model_of, progress, spec_of
from editledger.record.workspace import Workspace

if TYPE_CHECKING:
    from editledger.experiments.kind import Kind
    from editledger.schema.entry import Entry
    from editledger.schema.policy import Policy


def kinds() -> dict[str, Kind[Any]]:
    found = {module.name: _kind_in(module.name) for module in iter_modules(experiments.__path__)}
    return {name: kind for name, kind in found.items() if kind}


def _kind_in(module: str) -> Kind[Any] | None:
    name = f"{experiments.__name__}.{module}"
    if not (module.isidentifier() and find_spec(name)):
        return None
    kind: Kind[Any] | None = getattr(import_module(name), "KIND", None)
    return kind


def _table_of(spec: Json) -> str:
    return "assay" if "assay" in spec else "edit"


def draft_kind(path: Path) -> Kind[Any]:
    """An entry with [edit] is an edit. An [assay] names its kind."""
    spec = load_toml(path)
    if ("assay" in spec) == ("edit" in spec):
        raise BadInput(f"{path}: An entry has either [assay] or [edit].")
    if "edit" in spec:
        return kind_named("edit")
    name = str(spec["assay"].get("kind", "")) if isinstance(spec["assay"], dict) else ""
    kind = _kind_in(name)
    if not kind or name == "edit":
        raise BadInput(f"{path}: `assay.kind` is {name!r}. {suggest(name, kinds().keys() - {'edit'})}")
    return kind


def live_policy(workspace: Workspace) -> Policy:
    from editledger.schema.policy import Policy

    path = workspace.path(POLICY_FILE)
    return read_toml(path, Policy) if path.exists() else Policy()


def kind_named(name: str) -> Kind[Any]:
    kind = _kind_in(name)
    if not kind:
        raise BadInput(f"This editledger knows no experiment of the kind {name!r}. Upgrade to read this ledger.")
    return kind


def frozen_kind(record: Record) -> Kind[Any]:
    kind = kind_named(record.frozen.experiment)
    if record.frozen.rules not in kind.rule_versions:
        raise BadInput(f"{record.name} was frozen under the rules of a newer editledger. Upgrade to read this ledger.")
    return kind


def frozen_entry(record: Record) -> Entry:
    from pydantic import ValidationError

    try:
        entry: Entry = frozen_kind(record).entry_type.model_validate(record.frozen.entry)
    except ValidationError:
        raise CheckFailed(f"{record.frozen.path} holds no valid entry.") from None
    return entry


def status(record: Record) -> Status:
    """From its own record alone. `Programme.status` adds what the others say of it."""
    spec = spec_of(record)
    return Status(
        **vars(progress(record)),
        name=record.name,
        kind=_table_of(spec),
        title=str(spec.get("title", "")),
        author=str(spec.get("author", "")),
        model=model_of(spec),
        doubts=[],
    )


def entry_schema() -> Json:
    """The JSON Schema of entry.toml: what all entries say, and the tables of any one kind."""
    from pydantic.json_schema import models_json_schema

    from editledger.schema.entry import Entry

    references, definitions = models_json_schema([(kind.entry_type, "validation") for kind in kinds().values()])
    shared = Entry.model_json_schema()
    del shared["additionalProperties"]
    return shared | definitions | {"anyOf": list(references.values())}
