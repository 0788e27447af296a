"""Facts about a base that are slow to compute, cached with a checksum."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from editledger.record.files import Json, cache_folder, sha256, sha256_json, write_atomic


def place(what: str, key: object) -> Path:
    return cache_folder() / what / f"{sha256_json(key)}.checked.json"  # version 0.1 may share the cache


def recall(file: Path) -> Json | None:
    """None if the file is absent or damaged."""
    with suppress(OSError, LookupError, TypeError, ValueError):
        held = json.loads(file.read_bytes())
        if held["sha256"] == _checksum(file, held["facts"]):
            return dict(held["facts"])
    return None


def remember(file: Path, facts: Json) -> None:
    write_atomic(file, json.dumps({"sha256": _checksum(file, facts), "facts": facts}).encode())


def remembered(file: Path, compute: Callable[[], Json]) -> Json:
    facts = recall(file)
    if facts is None:
        facts = compute()
        with suppress(OSError):  # without a cache, the next run is only slower
            remember(file, facts)
    return facts


def _checksum(file: Path, facts: Json) -> str:
    """It covers the file's name, so that one base's facts never pass for another's."""
    return sha256(json.dumps([file.name, facts]).encode())
