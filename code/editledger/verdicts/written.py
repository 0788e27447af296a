"""An entry's own text, fit to be shown: valid or not, and without the path of its author's model folder."""

import json
from dataclasses import dataclass
from pathlib import PureWindowsPath

from editledger.errors import LedgerError
from editledger.formats.tables import read_text
from editledger.formats.toml import MOST_BYTES, load_toml, read_toml
from editledger.record.events import Record
from editledger.record.files import Json
from editledger.schema.entry import Entry
from editledger.verdicts.standing import spec_of


@dataclass(frozen=True)
class Written:
    spec: Json
    model: str
    toml: str
    mistake: str | None


def as_written(record: Record) -> Written:
    workspace, freeze, relative = record.workspace, record.last("freeze"), f"{record.folder}/entry.toml"
    spec = json.loads(json.dumps(spec_of(record), default=str), parse_constant=str)  # TOML has dates and nan
    toml, mistake, named = "", None, _model(spec)
    try:
        path = workspace.checked(relative, freeze.files[relative]) if freeze else workspace.material(relative)
        toml = read_text(path, MOST_BYTES)
        if not freeze:
            read_toml(path, Entry)
        elif freeze.data["base"]["absolute"]:
            named = _model(load_toml(path))
    except LedgerError as error:
        if not freeze:
            mistake = str(error).replace(f"{workspace.root}/", "").replace(str(workspace.root), "the workspace")
    if named.startswith(("~", "/")) or PureWindowsPath(named).is_absolute():
        spec["base"]["model"] = short = PureWindowsPath(named).name
        toml = toml.replace(named, short).replace(json.dumps(named)[1:-1], short)
    return Written(spec, _model(spec), toml, mistake)


def _model(spec: Json) -> str:
    return str(base.get("model", "")) if isinstance(base := spec.get("base"), dict) else ""
