"""CSV, TSV, JSON Lines, JSON arrays and Parquet, as people save them, turned into rows."""

import csv
import gzip
import io
import json
import re
import zlib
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
LFS_POINTER = "version https://git-lfs"

_JSON = (".jsonl", ".ndjson", ".json", ".traj")
DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_NEXT = re.compile(r"\S|\Z")


class NoHeader(BadInput):
    """No row of a delimited file names a known column."""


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
        source = io.BytesIO(_unzipped(path, most)) if path.suffix.lower() == ".gz" else path.open("rb")
        with io.TextIOWrapper(source, encoding="utf-8-sig") as file:
            text = file.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if text.startswith(LFS_POINTER):
        raise BadInput(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return text


def _unzipped(path: Path, most: int) -> bytes:
    data = bytearray()
    try:
        with gzip.open(path) as file:
            while piece := file.read(2**24):
                data += piece
                check_size(f"{path}, unpacked,", len(data), most)
    except (OSError, EOFError, zlib.error):
        raise BadInput(f"{path} is damaged, or is not a gzip file. Copy it again.") from None
    return bytes(data)


def ending(path: Path) -> str:
    """The suffix that tells the format, which for x.jsonl.gz is .jsonl."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, columns: Collection[str], bare: str | None = None) -> Iterator[Row]:
    """The rows that are not blank: at least one.

    A CSV header is known by naming some of `columns`. `bare` is the column of a JSON row that is only a string.
    """
    check_file(path)
    if path.suffix.lower() == ".parquet":
        rows = _parquet_rows(path)
    elif ending(path) in _JSON:
        rows = _json_rows(path, read_text(path), bare)
    elif ending(path) in DELIMITED:
        text = read_text(path)
        rows = iter(() if is_blank(text) else _csv_rows(path, text, columns))
    else:
        raise BadInput(f"{path} has no known ending. Save it as .csv, .tsv, .jsonl, .json or .parquet.")
    if (first := next(rows, None)) is None:
        raise BadInput(f"{path} has no rows. Add at least one.")
    yield first
    yield from rows


def object_row(path: Path, line: int, value: object, unit: str = "line", bare: str | None = None) -> Row:
    """A JSON object as a row."""
    if bare and isinstance(value, str):
        value = {bare: value}
    if not isinstance(value, dict):
        raise BadInput(f'{path}, {unit} {line}: {shown(value)} is not an object. Write each row as {{"id": ...}}.')
    names = _distinct(f"{path}, {unit} {line}", list(value))
    cells = dict(zip(names, value.values(), strict=True))
    return Row(path, line, cells, typed=True, spellings=dict(zip(names, value, strict=True)), unit=unit)


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow  # type: ignore[import-untyped]
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, page_checksum_verification=True) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(f"{path}, unpacked,", sum(group.total_byte_size for group in groups))
            records = file.read().to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError):  # the last two, from a spoilt value
        raise BadInput(
            f"{path} is damaged, or is not a Parquet file. Copy it again, or run `git lfs pull` if it is a pointer."
        ) from None
    for number, record in enumerate(records, 1):
        record.pop("__index_level_0__", None)  # a data frame's index
        if not all(map(is_blank, record.values())):
            yield object_row(path, number, record, "row")


def _json_rows(path: Path, text: str, bare: str | None) -> Iterator[Row]:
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
        row = object_row(path, line, value, bare=bare)
        if not all(map(is_blank, row.cells.values())):
            yield row
        if peek(end) == ",":
            peek(at + 1)
    if array and peek(at + 1):
        raise BadInput(f"{path}, line {line}: more follows the array. Keep one array, or one object a line.")


def _csv_rows(path: Path, text: str, columns: Collection[str]) -> list[Row]:
    limit = csv.field_size_limit(2**31 - 1)  # the default is shorter than one agent transcript
    try:
        return list(_each_csv_row(path, text, columns))
    finally:
        csv.field_size_limit(limit)


def _each_csv_row(path: Path, text: str, columns: Collection[str]) -> Iterator[Row]:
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
    for order, delimiter in enumerate("\t,;" if ending(path) in (".tsv", ".tab") else ",;\t"):
        source.seek(0)
        with suppress(csv.Error):
            for index, cells in enumerate(islice(csv.reader(source, delimiter=delimiter), HEADER_WITHIN)):
                names = {column_name(cell) for cell in cells if len(cell) < 200}
                if known := len(names.intersection(columns)):
                    spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                    found.append((-min(known, 2), index, -known, order, delimiter, spaced))
    if not found:
        opening = source.getvalue().lstrip()[:200].partition("\n")[0]
        raise NoHeader(
            f"{path}, line 1: no header with a known column was found: the file starts with {shown(opening)}. "
            "Start it with a row of column names, "
            f"such as {some(columns, 9)}, separated by commas, semicolons or tabs."
        )
    _, index, _, _, delimiter, spaced = min(found)
    return delimiter, index, spaced


def _distinct(where: str, written: list[str]) -> list[str]:
    names = [column_name(name) for name in written]
    if len(set(names)) < len(names) and (twice := [n for n, k in Counter(names).items() if n and k > 1]):
        raise BadInput(f"{where}: two columns are named `{twice[0]}`. Rename or remove one.")
    return names
