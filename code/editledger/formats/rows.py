"""One row of a user's table, and its cells as text, numbers and lists."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from editledger.errors import BadInput, some

_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-")
_DECIMAL = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}((,\d{3})+(\.\d+)?|(\.\d{3})+,\d+|(\s\d{3})+([.,]\d+)?)")
_LIST = re.compile(r"""\s*\[(\s*["']|[\d\s.,+-]*\]\s*$)""")
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


def column_name(written: str) -> str:
    return "_".join(written.lower().split())


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and (not value or value.isspace()))


def shown(value: object) -> str:
    """A value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def is_missing(value: object) -> bool:
    """Blank, or a number's absence as R, pandas and spreadsheets write it."""
    if isinstance(value, float):
        return math.isnan(value)
    return is_blank(value) or (isinstance(value, str) and value.strip().lower() in _MISSING)


def as_number(value: object) -> float | None:
    """A finite number or truth value, however it is spelled, or None."""
    if isinstance(value, str):
        text = value.strip().lower()
        value = float(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else _TRUTHS.get(text)
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, Any]  # by column name, in lower case with underscores
    typed: bool = False  # JSON tells text from numbers and lists; CSV does not
    spellings: dict[str, str] = field(default_factory=dict)  # JSON keys as they were written
    unit: str = "line"  # what `line` counts, where a file has no line for each row

    @property
    def where(self) -> str:
        return f"{self.path}, {self.place}"

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"

    def with_cells(self, cells: dict[str, Any]) -> "Row":
        """The same row with these cells set."""
        return Row(self.path, self.line, self.cells | cells, self.typed, self.spellings, self.unit)

    def reach(self, name: str) -> Any:
        """The cell of that name, or with dots a value inside a cell's objects. None if there is none."""
        if column_name(name) in self.cells:
            return self.cells[column_name(name)]
        column, *keys = name.split(".")
        value = self.parsed(column_name(column))
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def error(self, column: str, problem: str) -> BadInput:
        return BadInput(f"{self.where}: `{column}` {problem}")

    def missing(self, column: str, remedy: str = "Fill it in.") -> BadInput:
        if column in self.cells:
            return self.error(column, f"is empty. {remedy}")
        if near := get_close_matches(column, self.cells, n=1, cutoff=0.75):
            return self.error(column, f"is missing. Is `{near[0]}` meant to be it? {remedy}")
        return self.error(column, f"is missing: the row has {some(self.cells, 12) or 'nothing'}. {remedy}")

    def first(self, *columns: str) -> str | None:
        """The first of these columns that is filled in."""
        for column in columns:
            if column in self.cells and not is_blank(self.cells[column]):
                return column
        return None

    def either(self, *columns: str) -> str | None:
        """The one of these columns that is filled in."""
        filled = [column for column in columns if self.first(column)]
        if len(filled) > 1:
            raise self.error(filled[0], f"and `{filled[1]}` are both given. Keep one of them.")
        return filled[0] if filled else None

    def text(self, column: str) -> str | None:
        """The cell exactly as written, since a leading space changes the token."""
        return self.as_text(column, self.cells[column]) if self.first(column) else None

    def required(self, column: str) -> str:
        if (text := self.text(column)) is None:
            raise self.missing(column)
        return text

    def label(self, *columns: str) -> str | None:
        """An id or a name, without the spaces around it."""
        return self.required(column).strip() if (column := self.first(*columns)) else None

    def as_text(self, column: str, value: object) -> str:
        if isinstance(value, str):
            if not value.isascii() and (half := _HALF_A_CHARACTER.search(value)):
                raise self.error(column, f"holds {half[0]!a}, which is half of a character. Remove it.")
            return value
        if type(value) is int or (isinstance(value, float) and math.isfinite(value)):
            return str(value).removesuffix(".0")
        raise self.error(column, f"holds {shown(value)}, which is not text. Write it as a quoted string.")

    def number(self, column: str) -> float | None:
        """None where the cell is blank or holds no number."""
        value = self.cells.get(column)
        if isinstance(value, str) and _MAYBE_THOUSANDS.fullmatch(value.strip()):
            raise self.error(
                column,
                f"is {shown(value)}, which may hold a thousands separator. "
                "Write it with none, and with a point for decimals.",
            )
        return as_number(value)

    def integer(self, column: str, least: int = 0) -> int | None:
        if not self.first(column):
            return None
        value, number = self.cells[column], self.number(column)
        doubtful = re.fullmatch(r"[A-Za-z]+|[1-9]\d{0,2}\.000", str(value).strip())  # TRUE, or a thousand
        if number is None or number % 1 or number < least or doubtful:
            raise self.error(column, f"is {shown(value)}. Write a whole number, {least} or more.")
        return int(number)

    def texts(self, column: str) -> tuple[str, ...]:
        """A list, a single value, or in CSV a JSON list or values separated by `|`."""
        if not self.first(column):
            return ()
        value = self.cells[column]
        if isinstance(value, str) and not self.typed:
            value = self.parsed(column) if _LIST.match(value) else value.split("|")
        return tuple(self.as_text(column, item) for item in (value if isinstance(value, list) else [value]))

    def parsed(self, column: str) -> Any:
        """A cell that holds a list or an object, which CSV and some loggers keep as JSON text."""
        value = self.cells.get(column)
        if not isinstance(value, str):
            return value
        try:
            return None if is_blank(value) else json.loads(value)
        except (ValueError, RecursionError):
            raise self.error(column, f"is {shown(value)}. Write it as JSON, with double quotes.") from None

    def others(self, used: Iterable[str | None]) -> dict[str, Any]:
        """The remaining cells. JSON keys keep their case, which another harness may rely on."""
        skipped = set(used)
        return {self.spellings.get(name, name): v for name, v in self.cells.items() if name not in skipped}


class FirstSeen:
    """Refuses a name that an earlier row already had."""

    def __init__(self, column: str) -> None:
        self.column = column
        self.lines: dict[str, int] = {}

    def add(self, name: str, row: Row, content: str | None = None) -> None:
        if name in self.lines:
            what = "the same content" if name == content else f"`{self.column}` {shown(name)}"
            raise BadInput(
                f"{row.where}: {what} is already on {row.unit} {self.lines[name]}. "
                f"Remove one of the rows, or give each its own `{self.column}`."
            )
        self.lines[name] = row.line
