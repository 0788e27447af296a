"""An entry's own text, fit to be shown: valid or not, and without the paths of its author's model folders."""

import json
from dataclasses import dataclass

from editledger.errors import LedgerError
from editledger.experiments.registry import draft_kind, live_policy
from editledger.formats.tables import read_text
from editledger.formats.toml import MOST_BYTES, load_toml, read_toml
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.status import spec_of
from editledger.schema.base import shareable

_MODELS = ("base", "model"), ("edit", "checkpoint")


@dataclass(frozen=True)
class EntryText:
    """entry.toml, parsed and as text."""

    spec: Json
    experiment: str
    """The name of a valid draft's kind of experiment."""
    toml: str
    mistake: str | None
    """Why a draft is not valid."""


def entry_text(record: Record) -> EntryText:
    workspace, freeze = record.workspace, record.freeze
    relative = f"{record.folder}/entry.toml"
    spec = json.loads(json.dumps(spec_of(record), default=str), parse_constant=str)  # TOML has dates and nan
    toml, mistake = "", None
    experiment = "edit"
    written = spec
    try:
        path = record.file(freeze, relative) if freeze else workspace.material(relative)
        toml = read_text(path, MOST_BYTES)
        if not freeze:
            kind = draft_kind(path)
            experiment = kind.name
            read_toml(path, kind.entry_type, live_policy(workspace))
        elif freeze.base["absolute"] or "checkpoint" in spec.get("edit", ()):
            written = load_toml(path)
    except LedgerError as error:
        if not freeze:
            mistake = str(error).replace(f"{workspace.root}/", "").replace(str(workspace.root), "the workspace")
    models = {
        (table, key): str(written[table][key])
        for table, key in _MODELS
        if isinstance(written.get(table), dict) and key in written[table]
    }
    for (table, key), model in sorted(models.items(), key=lambda named: -len(named[1])):  # one may begin with the other
        short = shareable(model)
        if short != model:
            spec[table][key] = short
            toml = toml.replace(model, short).replace(json.dumps(model)[1:-1], short)
    return EntryText(spec, experiment, toml, mistake)
