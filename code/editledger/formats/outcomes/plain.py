"""Tables with `id` and `solved`, whose further numeric columns are behaviours."""

import re
from collections.abc import Iterator

from editledger.formats.outcomes.outcome import Outcome, Placed
from editledger.formats.rows import Row, as_number, shown

_IDS = ("id", "instance_id", "task_id")
COLUMNS = ("id", "solved", "sample", "group", "error", *_IDS[1:])
_LABELS = (*_IDS, "group")
_NO_ERROR = ("none", "null", "nan", "na", "n/a", "-", "[]", "{}")


def read(rows: list[Row]) -> list[Placed]:
    _refuse_mixed_marks(rows)
    placed = []
    for row, behaviours in zip(rows, _behaviours(rows), strict=True):
        if (name := row.label(*_IDS)) is None:
            raise row.missing("id", "Name the task of each row.")
        error = _errored(row)
        outcome = Outcome(
            id=name,
            solved=0.0 if error else _solved(row),
            error=error,
            sample=row.integer("sample") or 0,
            group=row.label("group"),
            behaviours=behaviours,
        )
        placed.append((row.where, outcome))
    return placed


def _refuse_mixed_marks(rows: list[Row]) -> None:
    """In a file with decimal commas, 1.520 may be a thousand and more."""

    def matching(pattern: str) -> Iterator[tuple[Row, str]]:
        for row in rows:
            for column, cell in row.cells.items():
                if not row.typed and column not in _LABELS and re.fullmatch(pattern, cell.strip()):
                    yield row, column

    commas = {row.path for row, _ in matching(r"-?\d+,\d+")}
    for row, column in matching(r"-?[1-9]\d{0,2}(\.\d{3})+") if commas else ():
        if row.path in commas:
            raise row.error(
                column,
                f"is {shown(row.cells[column])} in a file with decimal commas. "
                "Write numbers with one decimal mark and no thousands separator.",
            )


def _errored(row: Row) -> bool:
    """The cell holds a truth value, or the error's own message."""
    if not row.first("error"):
        return False
    value = row.cells["error"]
    return as_number(value) != 0 and str(value).strip().lower() not in _NO_ERROR


def _solved(row: Row) -> float:
    remedy = "Write true, false or a number from 0 to 1, or set `error` if the task could not be graded."
    if not row.first("solved"):
        raise row.missing("solved", remedy)
    if (solved := row.number("solved")) is None or not 0 <= solved <= 1:
        raise row.error("solved", f"is {shown(row.cells['solved'])}. {remedy}")
    return solved


def _behaviours(rows: list[Row]) -> list[dict[str, float]]:
    numbers: list[dict[str, float]] = [{} for _ in rows]
    numeric: dict[str, Row] = {}
    textual: dict[str, Row] = {}
    for row, found in zip(rows, numbers, strict=True):
        for column, value in row.cells.items():
            if column in COLUMNS or not row.first(column):
                continue
            # JSON says what is text: a reply may be "42" in one row and "Paris" in the next.
            quoted = row.typed and isinstance(value, str)
            if (number := as_number(value) if quoted else row.number(column)) is None:
                textual.setdefault(column, row)
                continue
            found[column] = number
            if not quoted:
                numeric.setdefault(column, row)
    for column, row in textual.items():
        if column in numeric:
            raise row.error(
                column,
                f"is {shown(row.cells[column])}, but a number in {numeric[column].where}. "
                "Write a number or leave it blank, or remove the column if it is no behaviour.",
            )
    return [{name: number for name, number in found.items() if name not in textual} for found in numbers]
