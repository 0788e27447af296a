"""A model's validation errors, reworded as one plain sentence for each key of the file."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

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


def explain(model: type, errors: Iterable[Error], most: int) -> dict[Key, str]:
    """For each key at fault, what to say after its name."""
    by_key: dict[Key, list[Error]] = {}
    known: dict[Key, list[str]] = {}
    for error in errors:
        key, siblings = _follow(model, error["loc"])
        if error["type"].startswith("union_tag"):
            key += (error["ctx"]["discriminator"].rpartition("|")[2].strip(" '"),)
        if key in by_key or len(by_key) < most:
            by_key.setdefault(key, []).append(error)
            known[key] = siblings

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
        case "missing" | "union_tag_not_found":
            strays = [name for name in value if name not in known] if isinstance(value, dict) else []
            near = get_close_matches(str(key[-1]), strays, n=1, cutoff=0.75)
            return f" is missing. Is `{near[0]}` meant to be it?" if near else " is missing. Add it."
        case "union_tag_invalid":
            return f" is {shown(context['tag'])}. {suggest(context['tag'], _words(context['expected_tags']))}"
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


def _follow(annotation: Any, location: Key) -> tuple[Key, list[str]]:
    """The key that a location means, less the labels of unions' members, and the keys allowed beside it."""
    key: Key = ()
    known: list[str] = []
    for part in location:
        members = _members(annotation)
        if len(members) > 1:
            annotation = next((member for member in members if _is_labelled(member, str(part))), Any)
            continue
        if part == "[key]":
            break
        key += (part,)
        if fields := _fields(members[0]):
            known, annotation = list(fields), fields.get(str(part), Any)
        else:
            inner = [argument for argument in get_args(members[0]) if argument is not ...] or [Any]
            by_position = get_origin(members[0]) is tuple and isinstance(part, int) and part < len(inner)
            known, annotation = [], inner[int(part) if by_position else -1]
    return key, known


def _members(annotation: Any) -> list[Any]:
    """The alternatives of a union, or else the type alone. Being optional adds no label."""
    if get_origin(annotation) is Annotated:
        return _members(get_args(annotation)[0])
    if get_origin(annotation) not in (Union, UnionType):
        return [annotation]
    members = [member for member in get_args(annotation) if member is not NoneType]
    return _members(members[0]) if len(members) == 1 else members


def _fields(model: Any) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in getattr(model, "model_fields", {}).items()}


def _is_labelled(member: Any, label: str) -> bool:
    """A member is labelled by its tag or, within the names of any validators, by its type."""
    inner = _members(member)
    if len(inner) > 1:
        return "union[" in label
    if any(label in get_args(annotation) for annotation in _fields(inner[0]).values()):
        return True
    outermost = re.sub(r"function-\w+\[(?:[^,]*\(\), )?", "", label).partition("[")[0].rstrip("]")
    return outermost == getattr(get_origin(inner[0]) or inner[0], "__name__", None)
