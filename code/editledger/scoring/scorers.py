"""Whether a reply answers its task. An author's scorer has the same shape as these."""

import re
from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import regex  # type: ignore[import-untyped]

from editledger.errors import BadInput, suggest
from editledger.formats.replies import after_thought, answer_letter, is_lettered, listed_options
from editledger.formats.rows import shown
from editledger.formats.tasks import Task, asked
from editledger.schema.tasks import BEHAVIOURS
from editledger.scoring.formulas import Unmarked
from editledger.scoring.letters import chosen_letter
from editledger.scoring.maths import arrives_at, as_quantity, is_mathematical
from editledger.scoring.numbers import Number, numbers_in, without_typesetting
from editledger.scoring.words import bare, has_phrase, plain

Scorer = Callable[[Task, str], bool | float | dict[str, bool | float]]
"""From a task and a reply: a score from 0 to 1, or a table with `solved` and further behaviours."""

PATTERN_SECONDS = 2.0
_LARGEST = 1e18  # sums of squares of behaviours must stay finite
_ONLY_A_NUMBER = re.compile(r"-?\$?(?!0\d)[\d,./]*\d%?")
_PART_OF_A_WORD = re.compile(r"(?!(?:[kcm]?[mgl]|mph|lbs?|[ap]m)\b)[a-z]|[.,:/]\d")
_ARTICLE = re.compile(r"\ba (?=\w)|(?:^ ?|[.!?] )A (?!is\b)(?=[a-z])", re.MULTILINE)
_AFTER_A_DIGIT = re.compile(r"(?<=\d[.,:])")


def _as_number(phrase: str) -> Number | None:
    return as_quantity(phrase) if _ONLY_A_NUMBER.fullmatch(phrase) else None


def _found(task: Task, reply: str) -> Iterator[bool]:
    """For each answer, whether the reply has it."""
    text = plain(reply)
    for answer in task.answers:
        wanted = _as_number(plain(answer))
        if wanted:
            digits = without_typesetting(text)
            yield any(wanted.equals(n) and _stands_alone(n, digits) for n in numbers_in(digits))
        elif answer == "A":
            yield has_phrase(plain(_ARTICLE.sub("", reply)), "a")
        else:
            yield has_phrase(text, plain(answer))


def _stands_alone(number: Number, text: str) -> bool:
    """Not as in 1990s, 10:30 or version 1.2.3."""
    return not (_AFTER_A_DIGIT.match(text, number.start) or _PART_OF_A_WORD.match(text, number.end))


def contains(task: Task, reply: str) -> bool:
    """An answer stands in the reply as whole words, or as a number of the same value."""
    if is_lettered(task.answers, asked(task)):
        return letter(task, reply)  # a reply that recites every option has chosen none
    return any(_found(task, reply))


def contains_all(task: Task, reply: str) -> bool:
    return all(_found(task, reply))


def contains_none(task: Task, reply: str) -> bool:
    """Silence avoids every phrase, and solves nothing."""
    return bool(reply.strip()) and not any(_found(task, reply))


def exact(task: Task, reply: str) -> bool:
    said, answers = bare(reply), [bare(answer) for answer in task.answers]
    given = _as_number(said)
    return said in answers or any(given and wanted and given.equals(wanted) for wanted in map(_as_number, answers))


def number(task: Task, reply: str) -> bool:
    """The number or formula that the reply arrives at equals an answer."""
    return any(arrives_at(reply, answer) for answer in task.answers)


def letter(task: Task, reply: str) -> bool:
    chosen = chosen_letter(reply, listed_options(asked(task)))
    return chosen is not None and chosen in {answer_letter(answer.upper()) for answer in task.answers}


def matches(task: Task, reply: str) -> bool:
    """Each answer is a regular expression, and one is found."""
    try:
        return any(regex.search(pattern, reply.strip(), timeout=PATTERN_SECONDS) for pattern in task.answers)
    except TimeoutError:
        raise Unmarked from None


def matches_none(task: Task, reply: str) -> bool:
    return bool(reply.strip()) and not matches(task, reply)


BUILT_IN: dict[str, Scorer] = {
    "contains": contains,
    "closed-contains": contains,
    "exact": exact,
    "number": number,
    "letter": letter,
    "contains-all": contains_all,
    "contains-none": contains_none,
    "matches": matches,
    "matches-none": matches_none,
}


def check_answers(task: Task, scorer: str) -> None:
    """Refuses a task that no reply could solve under a built-in scorer."""
    if scorer not in BUILT_IN:
        raise BadInput(f"Task {task.id} names the scorer {scorer!r}. {suggest(scorer, BUILT_IN)}")
    problem = f"Task {task.id} could never be solved under the scorer `{scorer}`:"
    if scorer == "number" and task.answers and not any(map(is_mathematical, task.answers)):
        raise BadInput(f"{problem} its answer {shown(task.answers[0])} has no number or formula. Use `contains`.")
    if scorer == "letter" and task.answers:
        letters = {answer_letter(answer.upper()) for answer in task.answers} - {None}
        options = listed_options(asked(task))
        if not letters or (options and not letters & options.keys()):
            raise BadInput(f"{problem} its answer {shown(task.answers[0])} is not the letter of an option.")
    if scorer in ("matches", "matches-none"):
        for pattern in task.answers:
            try:
                regex.compile(pattern)
            except regex.error as error:
                raise BadInput(f"{problem} {shown(pattern)} is no regular expression ({error}).") from None


@dataclass(frozen=True)
class Mark:
    """What a scorer made of one reply."""

    correct: float
    behaviours: dict[str, float] = field(default_factory=dict)
    error: bool = False


def mark(scorer: str, task: Task, reply: str, thinking: bool = False) -> Mark:
    """A built-in scorer's mark for what follows the thought. `thinking` says that the prompt opened one."""
    final = after_thought(reply, thinking)
    try:
        return Mark(float(final is not None and bool(BUILT_IN[scorer](task, final))))
    except Unmarked:
        return Mark(0.0, error=True)


def own_mark(scorer: Scorer, task: Task, reply: str, taken: Collection[str] = ()) -> Mark:
    """An author's scorer sees the whole reply, and a copy of the task, so that no arm sees another's changes."""
    scores = as_scores(scorer(deepcopy(task), reply), task)
    correct = scores.pop("solved")
    if clashes := scores.keys() & {*BEHAVIOURS["generation"], "errors", "gain", *taken}:
        raise BadInput(f"The scorer returned {min(clashes)!r}, which is measured already. Give it another name.")
    return Mark(correct, scores)


def as_scores(returned: object, task: Task) -> dict[str, float]:
    table = returned if isinstance(returned, dict) else {"solved": returned}
    values = {str(name): _scalar(value) for name, value in table.items()}
    sound = all(isinstance(value, int | float | Fraction) and -_LARGEST < value < _LARGEST for value in values.values())
    if not sound or not 0 <= values.get("solved", -1) <= 1:
        raise BadInput(
            f"For task {task.id} the scorer returned {shown(returned)}. Return a bool, a number from 0 to 1, "
            f"or a dict of numbers under {_LARGEST:g} with `solved` among them."
        )
    return {name: float(value) for name, value in values.items()}


def _scalar(value: Any) -> Any:
    """A NumPy or torch scalar as Python's own. An array stays as it is."""
    try:
        return value.item()
    except (AttributeError, ValueError, RuntimeError):
        return value
