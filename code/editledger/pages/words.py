"""How numbers, times, verdicts and labels are written, wherever they appear."""

from collections.abc import Iterable

from editledger.pages.blocks import Block, Line, Span, Style, Text
from editledger.schema.measures import Measure

NONE = "–"  # noqa: RUF001

_TONES: dict[Style, tuple[str, ...]] = {
    "good": ("holds", "advances", "confirmed", "worth-following", "held", "champion"),
    "bad": ("side-effects", "fails", "harmful", "damaging", "missed", "fails verification", "undermined"),
    "warn": ("not shown", "not measured", "not beaten", "improved", "invalid", "not-specific", "unreadable"),
}
LABELS = {
    "imported": "The outcomes were made elsewhere, so the base was not verified and the edit was not proven live.",
    "retrospective": "The outcomes are older than the freeze. They test no prediction and can promote nothing.",
    "reused": "Some of the held-out material had been seen or tuned on before, so this is not fresh evidence.",
    "overlaps development": "Some test items share a prompt, a group or a verb with the items that chose the sites.",
    "fewer tasks than planned": "The pool ran short of fresh tasks, so the test had less power than was planned.",
    "pool grown since the freeze": "Tasks were added to the pool after the freeze, and could be drawn.",
    "shares groups with the screen": "The tasks are fresh, but some come from the same groups as the screen's.",
}


def mark(word: str | None) -> Span:
    """A verdict, state or outcome, with its tone."""
    if not word:
        return Span(NONE, "quiet")
    return Span(word, next((tone for tone, words in _TONES.items() if word in words), "even"))


def code(text: object) -> Span:
    return Span(str(text), "code")


def number(value: float | None, sign: str = "") -> str:
    """About three digits, with whole numbers whole."""
    if value is None:
        return NONE
    if value == 0:
        return "0"
    if abs(value) < 1e-4:
        return f"{value:{sign}.1e}"
    if abs(value) >= 100:
        return f"{value:{sign},.1f}".removesuffix(".0")
    return f"{value:{sign}.3g}"


def signed(value: float | None) -> str:
    return number(value, "+")


def fixed(value: float | None, sign: str = "", places: int = 4) -> str:
    """For a column, whose points should line up."""
    return NONE if value is None else f"{value:{sign}z.{places}f}"


def percent(value: float | None, sign: str = "") -> str:
    return NONE if value is None else f"{number(100 * value, sign)}%"


def interval(measure: Measure, places: int = 1) -> str:
    return "" if measure.low is None else f"{fixed(measure.low, '+', places)} to {fixed(measure.high, '+', places)}"


def bounds(measure: Measure) -> str:
    """An interval in any unit."""
    return "" if measure.low is None else f"{signed(measure.low)} to {signed(measure.high)}"


def count(amount: float, noun: str, plural: str = "") -> str:
    return f"{number(amount)} {noun if amount == 1 else plural or noun + 's'}"


def when(time: str, *, exact: bool = False) -> str:
    return f"{time[:10]} {time[11 : 23 if exact else 19]} UTC"


def joined(parts: Iterable[str | Span], between: str = ", ") -> list[str | Span]:
    return [each for part in parts for each in (between, part)][1:]


def entry_link(name: str, root: str = "../") -> Span:
    return Span(name, link=f"{root}{name}/index.html")


def labelled(verdict: str | None, labels: Iterable[str]) -> Line:
    listed = ", ".join(labels)
    return [mark(verdict), *([Span(f" ({listed})", "quiet")] if listed else [])]


def next_step(command: str | None) -> list[Block]:
    return [Text(["Next: ", code(command)])] if command else []
