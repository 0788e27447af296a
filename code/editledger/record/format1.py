"""Events of format 1, as today's. The files themselves never change."""

from editledger.record.files import Json

# Format 1 had no such keys. They are spelt out here, so that no later default can change an old entry.
_ENTRY: Json = {"replaces": None, "approximations": []}
_BASE: Json = {"template": {}, "date": None, "bos": True}
_STAGE: Json = {
    "set": None,
    "shape": None,
    "columns": {},
    "answers": [],
    "metric": "solved",
    "better": "higher",
    "by": [],
    "placebos": None,
}
_EDIT_ENTRY: Json = {"guardrail": []}


def upgraded(kind: str, data: Json, files: list[str]) -> Json:
    """In format 1, a file's role was its place among the event's files."""
    written = next((path for path in files if "/transcripts-" in path), None)
    match kind:
        case "fit" | "sweep":
            return data | {"written": written}
        case "pretest":
            return data | {"observed": files[0], "written": written}
        case "inherit":
            return data | {"draft": data["from"]}
        case "freeze":
            return data | _frozen_entry(data["entry"])
        case "start":
            return data | {"plan": files[0], "pool": files[1] if files[1:] else None}
        case "selection":
            return data | {"rows": files[0], "selected": [f"block.{data['block']}"]}
        case "shard":
            return data | {"rows": files[0], "logs": files[1:]}
        case "import":
            return data | {"rows": files[0]}
    return data


def _frozen_entry(written: Json) -> Json:
    """Both kinds of entry had one schema, with the other kind's tables empty."""
    entry = _ENTRY | written | {"base": _BASE | written["base"]}
    entry["prediction"] = [{"reason": None} | prediction for prediction in written["prediction"]]
    if written["assay"]:
        for table in ("edit", "pretest", "stage"):
            del entry[table]
        return {"entry": entry, "experiment": "npz", "stages": ["assay"]}
    del entry["assay"]
    entry["stage"] = [_STAGE | stage for stage in written["stage"]]
    for stage in entry["stage"]:
        stage["harness"] = stage["harness"] and {"transcripts": None} | stage["harness"]
    return {"entry": _EDIT_ENTRY | entry, "experiment": "edit", "stages": [stage["name"] for stage in entry["stage"]]}
