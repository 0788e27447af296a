"""What every harness's results are read into."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime

from editledger.errors import BadInput, some, suggest


@dataclass(frozen=True)
class Outcome:
    id: str = ""
    solved: float = 0.0  # 0 to 1
    error: bool = False  # an errored task is unsolved, and stays in the denominator
    sample: int = 0  # which repeat of the task
    group: str | None = None
    content: str | None = None  # the harness's own hash of the task
    behaviours: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class OutcomeFile:
    rows: list[Outcome] = field(default_factory=list)
    format: str = "plain"  # or swe-runtime, lm-eval, inspect
    created: datetime | None = None  # the earliest time that the files themselves state


Placed = tuple[str, Outcome]  # an outcome, after the place where it was read


def choose(where: object, option: str, chosen: str | None, offered: Collection[str]) -> str:
    """The filter or metric to read. Among several, none is ever picked silently."""
    names = sorted(offered)
    if chosen is None and len(names) > 1:
        raise BadInput(f"{where} has several {option}s: {some(names, 12)}. Choose one with --{option}.")
    if chosen is not None and chosen not in names:
        raise BadInput(f"{where} has no {option} {chosen!r}. {suggest(chosen, names)}")
    return chosen or names[0]
