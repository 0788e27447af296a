"""What every harness's results are read into."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime

from editledger.errors import BadInput, some, suggest


@dataclass(frozen=True)
class Outcome:
    id: str = ""
    solved: float | None = 0.0  # 0 to 1, or None where the files are read for another metric
    error: bool = False  # an errored task is unsolved, and stays in the denominator
    sample: int = 0  # which repeat of the task
    group: str | None = None
    content: str | None = None  # the harness's own hash of the task
    behaviours: dict[str, float] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict, compare=False)  # what describes the task, for breakdowns


@dataclass(frozen=True)
class OutcomeFile:
    rows: list[Outcome] = field(default_factory=list)
    format: str = "plain"  # or swe-bench, lm-eval, inspect
    created: datetime | None = None  # the earliest time that the files themselves state
    metric: str = "solved"  # or the behaviour that was asked for
    lower_is_better: bool = False  # known only of a loss


Placed = tuple[str, Outcome]  # an outcome, after the place where it was read


@dataclass(frozen=True)
class Reading:
    """What one format's reader found."""

    placed: list[Placed]
    metric: str = "solved"
    lower_is_better: bool = False


def as_columns(table: object) -> dict[str, str]:
    """An object's scalar values as text."""
    values = table.items() if isinstance(table, dict) else ()
    return {
        name: value.strip() if isinstance(value, str) else json.dumps(value)
        for name, value in values
        if isinstance(value, str | int | float)
    }


def are_scores(values: Iterable[float]) -> bool:
    return all(0 <= value <= 1 for value in values)


def choose(where: object, option: str, chosen: str | None, offered: Collection[str]) -> str:
    """The filter or metric to read. Among several, none is ever picked silently."""
    names = sorted(offered)
    if chosen is None and len(names) > 1:
        raise BadInput(f"{where} has several {option}s: {some(names, 12)}. Choose one with --{option}.")
    if chosen is not None and chosen not in names:
        raise BadInput(f"{where} has no {option} {chosen!r}. {suggest(chosen, names)}")
    return chosen or names[0]
