"""CSV, TSV, JSON Lines and JSON arrays, as people save them, turned into rows."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from editledger.errors import BadInput, some
from editledger.formats.rows import Row, column_name, is_blank, shown

MOST_BYTES = 4 * 2**30
MOST_LEVELS = 100
HEADER_WITHIN = 50  # rows

_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_NEXT = re.compile(r"\S|\Z")


def check_size(name: object, size: int, most: int = MOST_BYTES) -> None:
    if size > most:
        raise BadInput(f"{name} is larger than the limit of {most // 2**20:,} MiB. Split or shorten it.")


def check_file(path: Path, most: int = MOST_BYTES) -> None:
    try:
        if not path.is_file():
            problem = "is not a file" if path.exists() else "does not exist"
            raise BadInput(f"{path} {problem}. Check the path.")
        check_size(path, path.stat().st_size, most)
        path.open("rb").close()
    except OSError as error:
        raise BadInput(f"{path} cannot be read ({error.strerror}). Check the path and its rights.") from None


def check_nesting(where: str, value: object) -> None:
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep(where)


def too_deep(where: str) -> BadInput:
    return BadInput(f"{where}: values are nested beyond the limit of {MOST_LEVELS} levels. Flatten them.")


def read_text(path: Path, most: int = MOST_BYTES) -> str:
    """The file's text, without a byte-order mark and with every line ending as a newline."""
    check_file(path, most)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def read_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    """The rows that are not blank: at least one. A CSV header is known by naming some of `columns`."""
    check_file(path)
    suffix = path.suffix.lower()
    if suffix not in _JSON + _DELIMITED:
        raise BadInput(f"{path} has no known ending. Save it as .csv, .tsv, .jsonl or .json.")
    text = read_text(path)
    rows = _json_rows(path, text) if suffix in _JSON or is_blank(text) else _csv_rows(path, text, columns)
    if (first := next(rows, None)) is None:
        raise BadInput(f"{path} has no rows. Add at least one.")
    yield first
    yield from rows


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Objects one after another, or in an array. Decoding each in place keeps its line number."""
    line, at = 1, 0

    def unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(table := dict(pairs)) < len(pairs):
            _distinct(f"{path}, line {line}", [key or '""' for key, _ in pairs])
        return table

    def peek(start: int) -> str:
        nonlocal line, at
        found = _NEXT.search(text, start)
        assert found
        line += text.count("\n", at, found.start())
        at = found.start()
        return found[0]

    decoder = json.JSONDecoder(object_pairs_hook=unrepeated)
    if array := peek(0) == "[":
        peek(at + 1)
    while peek(at) != ("]" if array else ""):
        where = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise BadInput(
                f"{where}: this row is not valid JSON ({error.msg.removesuffix(' at')} at line "
                f"{error.lineno}, column {error.colno}). Correct it, or remove it if it was cut short."
            ) from None
        except ValueError:
            raise BadInput(f"{where}: a number has thousands of digits. Put it in quotes.") from None
        except RecursionError:
            raise too_deep(where) from None
        if text.count("{", at, end) + text.count("[", at, end) > MOST_LEVELS:
            check_nesting(where, value)
        if not isinstance(value, dict):
            raise BadInput(f'{where}: {shown(value)} is not an object. Write each row as {{"id": ...}}.')
        if not all(map(is_blank, value.values())):
            names = _distinct(where, list(value))
            cells = dict(zip(names, value.values(), strict=True))
            yield Row(path, line, cells, typed=True, spellings=dict(zip(names, value, strict=True)))
        if peek(end) == ",":
            peek(at + 1)
    if array and peek(at + 1):
        raise BadInput(f"{path}, line {line}: more follows the array. Keep one array, or one object a line.")


def _csv_rows(path: Path, text: str, columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # the default is shorter than one agent transcript
    source = io.StringIO(text)
    delimiter, header, spaced = _find_header(path, source, columns)
    source.seek(0)
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    names: list[str] = []
    line = 1
    try:
        for index, cells in enumerate(reader):
            while cells and is_blank(cells[-1]):
                cells.pop()
            if index == header:
                names = _distinct(f"{path}, line {line}", cells)
            elif names and len(cells) > len(names):
                raise BadInput(
                    f"{path}, line {line}: the row has {len(cells)} cells and the header {len(names)}. "
                    f"Put double quotes around a cell that holds {delimiter!r}, or name the last column."
                )
            elif names and cells and not _repeats(names, cells):
                row: dict[str, Any] = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
                row.pop("", None)  # a data frame's index has no name
                yield Row(path, line, row)
            line = reader.line_num + 1
    except csv.Error:
        raise BadInput(
            f"{path}, line {line}: a quoted cell does not end at its closing quote. "
            'Put double quotes around the whole cell, and write each one inside it as "".'
        ) from None


def _repeats(names: list[str], cells: list[str]) -> bool:
    """Files joined end to end bring their headers along."""
    return len(cells) == len(names) > 1 and all(
        column_name(cell.lstrip("\ufeff")) == name for cell, name in zip(cells, names, strict=True)
    )


def _find_header(path: Path, source: io.StringIO, columns: Collection[str]) -> tuple[str, int, bool]:
    """The delimiter and row that first name two known columns, or else one: a title may name one too.

    Also whether a space follows each delimiter. Only then is a cell's leading space not part of its text.
    """
    found = []
    for order, delimiter in enumerate("\t,;" if path.suffix.lower() in (".tsv", ".tab") else ",;\t"):
        source.seek(0)
        with suppress(csv.Error):
            for index, cells in enumerate(islice(csv.reader(source, delimiter=delimiter), HEADER_WITHIN)):
                names = {column_name(cell) for cell in cells if len(cell) < 200}
                if known := len(names.intersection(columns)):
                    spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                    found.append((-min(known, 2), index, -known, order, delimiter, spaced))
    if not found:
        raise BadInput(
            f"{path}, line 1: no header was found. Start the file with a row of column names, "
            f"such as {some(columns, 9)}, separated by commas, semicolons or tabs."
        )
    _, index, _, _, delimiter, spaced = min(found)
    return delimiter, index, spaced


def _distinct(where: str, written: list[str]) -> list[str]:
    names = [column_name(name) for name in written]
    if len(set(names)) < len(names) and (twice := [n for n, k in Counter(names).items() if n and k > 1]):
        raise BadInput(f"{where}: two columns are named `{twice[0]}`. Rename or remove one.")
    return names
