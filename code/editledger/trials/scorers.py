"""Whether a reply answers its task. An author's scorer has the same shape as these."""

import math
import re
import unicodedata
from collections.abc import Callable
from numbers import Real

from editledger.errors import BadInput
from editledger.formats.tasks import Task
from editledger.record.files import Json

Scorer = Callable[[Task, str], bool | float | dict[str, bool | float]]
"""From a task and a reply: a score from 0 to 1, or a table with `solved` and further behaviours."""

_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?")
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""Scripts in which no space marks the end of a word."""


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").split())


def contains(task: Task, reply: str) -> bool:
    """An answer stands in the reply as whole words: 5 is not found in 15, 5.5 or 5,000."""
    letter, text = rf"[^\W{_UNSPACED}]", _plain(reply)
    for answer in map(_plain, task.answers):
        before = rf"(?<!{letter})" * bool(re.match(letter, answer)) + r"(?<!\d[.,])" * answer[:1].isdigit()
        after = rf"(?!{letter})" * bool(re.match(letter, answer[-1:])) + r"(?![.,]\d)" * answer[-1:].isdigit()
        if answer and re.search(before + re.escape(answer) + after, text):
            return True
    return False


def exact(task: Task, reply: str) -> bool:
    return _plain(reply).rstrip(".") in {_plain(answer).rstrip(".") for answer in task.answers}


def number(task: Task, reply: str) -> bool:
    """The reply's last number equals an answer's."""
    given, *wanted = (
        [float(n.replace(",", "")) for n in _NUMBER.findall(text)[-1:]] for text in (reply, *task.answers)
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
