"""Whether a reply answers its task. An author's scorer has the same shape as these."""

import math
import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from numbers import Real

from editledger.errors import BadInput
from editledger.formats.tasks import Task
from editledger.models.tokens import LETTER
from editledger.record.files import Json

Scorer = Callable[[Task, str], bool | float | dict[str, bool | float]]
"""From a task and a reply: a score from 0 to 1, or a table with `solved` and further behaviours."""

_NUMBER = re.compile(rf"(?<!{LETTER})(?<!\.)-?(?:\d+/[1-9]\d*|\d+(?:,\d{{3}})*(?:\.\d+)?|\.\d+)")
_SPELLINGS = str.maketrans("\u2019\u2212\u2044", "'-/")


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_SPELLINGS).split())


def contains(task: Task, reply: str) -> bool:
    """An answer stands in the reply as whole words: 5 is not found in 15, -5, 5.5, 5,000 or 1/5."""
    text = _plain(reply)
    for answer in map(_plain, task.answers):
        before = (
            rf"(?<!{LETTER})" * bool(re.match(LETTER, answer))
            + r"(?<!\d[.,/])(?<!(?<![\w-])[-.])" * answer[:1].isdigit()
        )
        after = rf"(?!{LETTER})" * bool(re.match(LETTER, answer[-1:])) + r"(?![.,/]\d)" * answer[-1:].isdigit()
        if answer and re.search(before + re.escape(answer) + after, text):
            return True
    return False


def exact(task: Task, reply: str) -> bool:
    return _plain(reply).rstrip(".") in {_plain(answer).rstrip(".") for answer in task.answers}


def number(task: Task, reply: str) -> bool:
    """The reply's last number equals an answer's."""
    given, *wanted = (
        [Fraction(n.replace(",", "")) for n in _NUMBER.findall(_plain(text))[-1:]] for text in (reply, *task.answers)
    )
    return bool(given) and given in wanted


BUILT_IN: dict[str, Scorer] = {
    "contains": contains,
    "closed-contains": contains,
    "exact": exact,
    "number": number,
}


def as_scores(returned: object, task: Task) -> dict[str, float]:
    table = returned if isinstance(returned, dict) else {"solved": returned}
    values: Json = {str(name): value.item() if hasattr(value, "item") else value for name, value in table.items()}
    if (
        not all(isinstance(v, Real) and math.isfinite(v) for v in values.values())
        or not 0 <= values.get("solved", -1) <= 1
    ):
        raise BadInput(
            f"For task {task.id} the scorer returned {returned!r}. Return a bool, a number from 0 to 1, "
            "or a dict of numbers with `solved` among them."
        )
    return {name: float(value) for name, value in values.items()}
