"""What can go wrong, by what the user should do about it."""

from collections.abc import Iterable


class LedgerError(Exception):
    """An error with a finished sentence, shown without a traceback."""

    exit_status = 1


class BadInput(LedgerError):
    """An argument or a file must change."""

    exit_status = 2


class Busy(BadInput):
    """Another process holds what this one needs."""


class CheckFailed(LedgerError):
    """Something differs from what the record says."""


class InvalidRun(CheckFailed):
    """A run failed a validity check. It is never a finding, and may be tried again."""


class Outage(InvalidRun):
    """A harness erred on every task of an arm that has no reason to."""


class Unfinished(LedgerError):
    """A run stopped for a reason outside the experiment. The same command resumes it."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them."""
    from difflib import get_close_matches

    known = list(choices)
    if near := get_close_matches(word, known, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {some(known, 12)}." if known else "There are none to choose from."


def some(names: Iterable[str], most: int = 5) -> str:
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more
