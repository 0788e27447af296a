"""A model's validation errors, reworded as one plain sentence for each key of the file."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from editledger.errors import suggest
from editledger.formats.rows import shown

Key = tuple[str | int, ...]
Error = Mapping[str, Any]

_TYPES = {
    "string": "text in quotes",
    "path": "a path in quotes",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    **dict.fromkeys(("list", "tuple", "set", "frozen"), "a list in [brackets]"),
    **dict.fromkeys(("dict", "model", "dataclass"), "a table"),
}
_BOUNDS = {
    "greater_than": "a number above {gt}",
    "greater_than_equal": "{ge} or more",
    "less_than": "a number below {lt}",
    "less_than_equal": "{le} or less",
    "multiple_of": "a multiple of {multiple_of}",
    "finite_number": "a finite number",
    "too_short": "a list of {min_length} or more",
    "too_long": "a list of {max_length} or fewer",
    "string_too_short": "text of {min_length} or more characters",
    "string_too_long": "text of {max_length} or fewer characters",
    "string_pattern_mismatch": "text that matches {pattern}",
}


def dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")


def explain(written: Any, errors: Iterable[Error], most: int) -> dict[Key, str]:
    """For each key at fault, what to say after its name."""
    by_key: dict[Key, list[Error]] = {}
    known: dict[Key, list[str]] = {}
    for error in errors:
        key = _key_of(written, error)
        if key in by_key or len(by_key) < most:
            by_key.setdefault(key, []).append(error)
            known[key] = error.get("ctx", {}).get("known", [])

    # What a mistyped key was meant to be is missing too, but that is the same mistake.
    meant = {
        (*key[:-1], near)
        for key, found in by_key.items()
        if found[0]["type"] == "extra_forbidden"
        for near in get_close_matches(str(key[-1]), known[key], n=1)
    }
    # A fault inside a value shows which alternative of a union was intended.
    parents = {key[:n] for key in by_key for n in range(len(key))}
    return {
        key: _sentence(key, found, known[key])
        for key, found in by_key.items()
        if key not in parents and not (key in meant and found[0]["type"] == "missing")
    }


def _sentence(key: Key, errors: list[Error], known: list[str]) -> str:
    # Likewise, an alternative that got past the type check speaks for the others.
    errors = [error for error in errors if not _wrong_type(error)] or errors
    error = next((error for error in errors if error["type"] == "value_error"), errors[0])
    value, context = error["input"], error.get("ctx", {})
    match error["type"]:
        case "value_error" | "assertion_error":
            return f": {context['error']}"
        case "extra_forbidden":
            return f" is not a known key. {suggest(str(key[-1]), known)}"
        case "missing":
            strays = [name for name in value if name not in known] if isinstance(value, dict) else []
            near = get_close_matches(str(key[-1]), strays, n=1, cutoff=0.75)
            return f" is missing. Is `{near[0]}` meant to be it?" if near else " is missing. Add it."
        case "literal_error" | "enum" if isinstance(value, str) and (words := _words(context["expected"])):
            if get_close_matches(value, words):
                return f" is {shown(value)}. {suggest(value, words)}"
    written = "a table" if isinstance(value, dict) else shown(value)
    wanted = " or ".join(dict.fromkeys(map(_wanted, errors)))
    if isinstance(value, dict) and error["type"] in ("list_type", "tuple_type"):
        return f" is a single table. Write {wanted}, or head each table with [[double brackets]]."
    return f" is {written.lower() if isinstance(value, bool) else written}. Write {wanted}."


def _wrong_type(error: Error) -> bool:
    return bool(error["type"].endswith(("_type", "_parsing", "_from_float", "literal_error")))


def _wanted(error: Error) -> str:
    kind, context = error["type"], error.get("ctx", {})
    if kind in _BOUNDS:
        return _BOUNDS[kind].format(**{k: f"{v:g}" if isinstance(v, float) else v for k, v in context.items()})
    if _wrong_type(error) and (name := _TYPES.get(kind.partition("_")[0])):
        return name
    return str(context.get("expected") or error["msg"].removeprefix("Input should be "))


def _words(listed: str) -> list[str]:
    return re.findall(r"'([^']*)'", listed)


def _key_of(written: Any, error: Error) -> Key:
    """pydantic's location also labels the members of unions. The key is those parts of it that the file has."""
    key: Key = ()
    for part in error["loc"]:
        in_table = isinstance(written, dict) and part in written
        in_list = isinstance(written, list) and isinstance(part, int) and part < len(written)
        if in_table or in_list:
            key += (part,)
            written = written[part]
    return (*key, error["loc"][-1]) if error["type"] == "missing" else key
