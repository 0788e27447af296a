"""TOML files checked against a model, with each mistake traced to its key and line."""

from __future__ import annotations

import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from editledger.errors import BadInput
from editledger.formats.tables import MOST_LEVELS, check_nesting, read_text, too_deep
from editledger.formats.validation import Key, dotted, explain

if TYPE_CHECKING:
    from pydantic import BaseModel

M = TypeVar("M", bound="BaseModel")

MOST_BYTES = 4 * 2**20
_MOST_MISTAKES = 20

_PART = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')"""
_KEY = rf"{_PART}(?:[ \t]*+\.[ \t]*+{_PART})*+"
_STATEMENT = re.compile(rf"\s*(?:(\[\[?)\s*({_KEY})\s*\]|({_KEY})\s*=)")
_LONG_KEY = re.compile(rf"(?:^|[{{,])[ \t\[]{{0,99}}+(?:{_PART}[ \t]*+\.[ \t]*+){{{MOST_LEVELS}}}", re.M)
_REMEDIES = {
    "Invalid value": "Put text in straight quotes, and write true, false and numbers as in 0.5.",
    "Cannot overwrite": "Give each key once.",
    "Cannot declare": "Give each [table] once; a repeated one is written [[table]].",
    "Unescaped": "Put text with backslashes in 'single quotes'.",
    "Invalid hex": "Put text with backslashes in 'single quotes'.",
    "Illegal character": 'Close the quote, or use """triple quotes""" for several lines.',
    "Unterminated": "Close the quote.",
    "Unclosed": "Separate the items with commas, and close the bracket.",
}


def load_toml(path: Path) -> dict[str, Any]:
    return _parse(path, read_text(path, MOST_BYTES))


def read_toml(path: Path, model: type[M], context: object = None) -> M:
    from pydantic import ValidationError

    text = read_text(path, MOST_BYTES)
    written = _parse(path, text)
    try:
        return model.model_validate(written, context=context)
    except ValidationError as error:
        mistakes = explain(written, error.errors(include_url=False), most=_MOST_MISTAKES)
    lines = _lines(text)
    report = []
    for key, sentence in mistakes.items():
        # A missing key is reported at its table.
        line = next((lines[key[:n]] for n in range(len(key), 0, -1) if key[:n] in lines), 0)
        where = f"{path}, line {line}" if line else str(path)
        report.append((line, f"{where}: `{dotted(key)}`{sentence}" if key else f"{where}{sentence}"))
    raise BadInput("\n".join(message for _, message in sorted(report)))


def _parse(path: Path, text: str) -> dict[str, Any]:
    if _LONG_KEY.search(text):  # tomllib takes quadratic time over a dotted key
        raise too_deep(str(path))
    try:
        data = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).rpartition(" (at ")
        lines = text.rstrip().split("\n")
        line = min(int(found[0]), len(lines)) if (found := re.search(r"\d+", place)) else len(lines)
        remedy = next(
            (remedy for start, remedy in _REMEDIES.items() if problem.startswith(start)),
            "Write one `key = value` or `[table]` a line, with text in quotes and decimals as in 0.5.",
        )
        excerpt = lines[line - 1].strip()[:60]
        raise BadInput(f"{path}, line {line}: `{excerpt}` is not valid TOML ({problem}). {remedy}") from None
    except ValueError:
        raise BadInput(f"{path}: a number has thousands of digits. Put it in quotes.") from None
    except RecursionError:
        raise too_deep(str(path)) from None
    check_nesting(str(path), data)
    return data


def _lines(text: str) -> dict[Key, int]:
    """Where each table and key is first written, which tomllib does not keep."""
    lines: dict[Key, int] = {}
    repeats: Counter[Key] = Counter()
    table: Key = ()
    open_quote = None
    for number, line in enumerate(text.split("\n"), 1):
        if not open_quote and (statement := _STATEMENT.match(line)):
            bracket, header, name = statement.groups()
            key: Key = () if bracket else table
            parts = re.findall(_PART, header or name)
            for i, part in enumerate(parts, 1):
                key += (part.strip("\"'"),)
                lines.setdefault(key, number)
                if bracket == "[[" and i == len(parts):
                    repeats[key] += 1
                if repeats[key]:
                    key += (repeats[key] - 1,)
                    lines.setdefault(key, number)
            if bracket:
                table = key
        if open_quote or not line.lstrip().startswith("#"):
            for quote in re.findall("\"\"\"|'''", line):
                open_quote = None if quote == open_quote else open_quote or quote
    return lines
