"""The task columns by which a gain is broken down."""

from collections.abc import Mapping, Sequence

from editledger.errors import BadInput, suggest
from editledger.formats.outcomes.outcome import as_columns
from editledger.formats.rows import column_name
from editledger.formats.tasks import Task

Labels = Mapping[str, str]
"""One task's value in each column."""

MOST_VALUES = 100
_FEW_VALUES = 8
_FEW_COLUMNS = 4
_SHORT = 40


def labels_of(task: Task, by: Sequence[str] | None = None) -> Labels:
    return picked(as_columns(task.extra | {"group": task.group}), by)


def picked(columns: Labels, by: Sequence[str] | None = None) -> Labels:
    """The filled columns, under their plain names or else under the names in `by`."""
    filled = {column_name(name): value for name, value in columns.items() if value}
    return filled if by is None else {name: filled[column_name(name)] for name in by if column_name(name) in filled}


def columns_to_break_down(labels: Sequence[Labels], asked: Sequence[str] | None, where: str) -> list[str]:
    """Those asked for, checked; or else those with a few short values."""
    values: dict[str, set[str]] = {}
    for own in labels:
        for column, value in own.items():
            values.setdefault(column, set()).add(value)
    if asked is None:
        most = min(_FEW_VALUES, len(labels) // 2)
        few = [column for column, own in values.items() if 2 <= len(own) <= most and max(map(len, own)) <= _SHORT]
        return few[:_FEW_COLUMNS]
    for column in asked:
        if column_name(column) not in values:
            raise BadInput(f"{where} has no column {column!r} to break results down by. {suggest(column, values)}")
        count = len(values[column_name(column)])
        if count > MOST_VALUES:
            raise BadInput(f"The column {column!r} of {where} has {count:,} values. A breakdown takes {MOST_VALUES}.")
    return list(asked)
