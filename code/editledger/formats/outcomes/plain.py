"""Tables with `id` and `solved`, whose further numeric columns are behaviours."""

import re
from collections.abc import Collection, Iterator

from editledger.errors import BadInput, suggest
from editledger.formats.outcomes.outcome import Outcome, Reading, as_columns
from editledger.formats.rows import Row, as_number, column_name, is_missing, shown
from editledger.formats.tables import object_row

_IDS = ("id", "instance_id", "task_id")
COLUMNS = ("id", "solved", "sample", "group", "error", *_IDS[1:])
SOLVED = ("solved", "passed", "resolved", "is_correct", "success")
_LABELS = (*_IDS, "group")
_NO_ERROR = ("[]", "{}")


def unkeyed(rows: list[Row]) -> list[Row]:
    """The rows of a file that is one object keyed by id. Any other file's rows stay as they are."""
    whole = rows[0]
    if len(rows) > 1 or not whole.typed or whole.cells.keys() & {*_IDS, *SOLVED}:
        return rows
    if not all(isinstance(value, dict | int | float) for value in whole.cells.values()):
        return rows
    found = []
    for number, (name, value) in enumerate(whole.others([]).items(), 1):
        cells = value if isinstance(value, dict) else {"solved": value}
        found.append(object_row(whole.path, number, cells, "item").with_cells({"id": name}))
    return found


def read(rows: list[Row], metric: str | None) -> Reading:
    _refuse_mixed_marks(rows)
    offered = dict.fromkeys(column for row in rows for column in row.cells)
    score = _score_column(rows[0], offered)
    wanted = column_name(metric) if metric else score
    if wanted != score and wanted not in offered:
        raise BadInput(f"{rows[0].path} has no column {metric!r}. {suggest(wanted, offered)}")
    if wanted != score and wanted in COLUMNS:
        raise BadInput(f"`{wanted}` measures nothing. Give --metric a column of numbers.")

    placed = []
    for row, behaviours in zip(rows, _behaviours(rows, score), strict=True):
        if (name := row.label(*_IDS)) is None:
            raise row.missing("id", "Name the task of each row.")
        error = _errored(row)
        solved = None
        if wanted == score or score in offered:
            solved = 0.0 if error else _solved(row, score)
        if wanted != score and not error:
            behaviours[wanted] = _measured(row, wanted)
        outcome = Outcome(
            id=name,
            solved=solved,
            error=error,
            sample=row.integer("sample") or 0,
            group=row.label("group"),
            behaviours=behaviours,
            columns=as_columns({k: v for k, v in row.cells.items() if k not in (*_IDS, score, "sample", "error")}),
        )
        placed.append((row.where, outcome))
    return Reading(placed, "solved" if wanted == score else wanted)


def _score_column(first: Row, offered: Collection[str]) -> str:
    names = [name for name in SOLVED if name in offered]
    if "solved" not in names and len(names) > 1:
        raise first.error(names[0], f"and `{names[1]}` are both given. Rename the one that counts to `solved`.")
    return names[0] if names else "solved"


def _measured(row: Row, column: str) -> float:
    number = row.number(column)
    if number is None:
        raise row.error(
            column, f"is {shown(row.cells.get(column))}. Write a number, or set `error` if the task was not measured."
        )
    return number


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
    value = row.cells.get("error")
    if is_missing(value):
        return False
    return as_number(value) != 0 and str(value).strip().lower() not in _NO_ERROR


def _solved(row: Row, column: str) -> float:
    remedy = "Write true, false or a number from 0 to 1, or set `error` if the task could not be graded."
    if column not in row.cells:
        raise row.missing(column, "Add it, or name a column of numbers with --metric.")
    if not row.first(column):
        raise row.missing(column, remedy)
    solved = row.number(column)
    if solved is None or not 0 <= solved <= 1:
        raise row.error(column, f"is {shown(row.cells[column])}. {remedy}")
    return solved


def _behaviours(rows: list[Row], score: str) -> list[dict[str, float]]:
    numbers: list[dict[str, float]] = [{} for _ in rows]
    numeric: dict[str, Row] = {}
    textual: dict[str, Row] = {}
    for row, found in zip(rows, numbers, strict=True):
        for column, value in row.cells.items():
            if column in COLUMNS or column == score or is_missing(value):
                continue
            # JSON says what is text: a reply may be "42" in one row and "Paris" in the next.
            quoted = row.typed and isinstance(value, str)
            number = as_number(value) if quoted else row.number(column)
            if number is None:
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
