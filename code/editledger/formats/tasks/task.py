"""One task, and how a row with editledger's own column names becomes one."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from editledger.formats.content import fingerprint, squeeze
from editledger.formats.messages import Message, read_messages
from editledger.formats.rows import Row, is_blank

SHOWN = ("prompt", "messages", "choices", "good", "bad", "sentence_good", "sentence_bad")
JUDGED = ("answer", "answers", "correct", "scorer", "max_tokens")
RENAMED = "renamed prompt"
"""A cell that no file can have, since column names hold no spaces."""
IDS = ("id", "instance_id")


@dataclass(frozen=True)
class Task:
    """A prompt to answer, choices to rank, a text to predict, or only an id for another harness."""

    id: str = ""
    group: str | None = None  # tasks of one group are not independent evidence
    prompt: str | None = None
    messages: tuple[Message, ...] | None = None
    answers: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    correct: int = 0  # an index into `choices`
    scorer: str | None = None
    max_tokens: int | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    continuation: str | None = None  # the text that is scored: after the prompt, or after each choice
    known_by: str | None = None  # the file's own prompt, where it alone tells the task from the others

    @property
    def kind(self) -> Literal["generation", "choice", "text", "outside"]:
        if self.choices:
            return "choice"
        if self.continuation is not None:
            return "text"
        return "outside" if self.prompt is None and self.messages is None else "generation"

    @cached_property
    def content(self) -> str:
        """What the model is shown, so that a task is known again under another id."""
        if self.kind == "outside":
            return fingerprint("outside", self.id)
        if self.known_by:
            return Task(prompt=self.known_by).content
        if self.kind == "text" and not self.prompt:
            return Task(prompt=self.continuation).content
        turns = self.messages or ({"role": "user", "content": self.prompt},)
        shown = [turn | {"content": squeeze(turn.get("content") or "")} for turn in turns]
        ending = [squeeze(self.continuation)] if self.continuation else []
        return fingerprint(shown, sorted(map(squeeze, self.choices)), *ending)


def task_fields(row: Row, **given: Any) -> dict[str, Any]:
    """The fields of a row's task, with those that its shape has `given`. The id is empty if the row has none."""
    named_by = row.first(*IDS)
    fields: dict[str, Any] = {"id": row.label(*IDS) or _blimp_id(row) or "", "group": row.label("group")}
    shaped = "choices" in given or "continuation" in given
    if not shaped and not row.first(*SHOWN):
        if not fields["id"]:
            raise no_prompt(row)
        return fields | {"extra": row.others([named_by, "group"])}

    fields |= {
        "scorer": row.label("scorer"),
        "max_tokens": row.integer("max_tokens", least=1),
        "extra": row.others([named_by, "id", "group", RENAMED, *given, *SHOWN, *JUDGED]),
    }
    if shaped:
        return fields | given

    fields["choices"], fields["correct"] = _choices(row)
    if row.either("prompt", "messages") == "messages":
        if fields["choices"]:
            raise row.error("messages", "cannot go with choices. Give their context as `prompt`.")
        fields["messages"] = read_messages(row, "messages", row.parsed("messages"))
    return fields | {"prompt": row.text("prompt"), "answers": answers_of(row)} | given


def no_prompt(row: Row) -> Exception:
    return row.missing(
        "prompt", 'Give `prompt`, `messages` or `choices`, or name yours with columns = { prompt = "..." }.'
    )


def answers_of(row: Row) -> tuple[str, ...]:
    column = row.either("answers", "answer") or "answers"
    written = row.cells.get(column)
    if isinstance(written, bool):
        return ("true", "yes") if written else ("false", "no")
    if column == "answer" and isinstance(written, str) and _is_formula(written.strip()):
        return (written.strip(),)
    return tuple(answer.strip() for answer in row.texts(column) if not is_blank(answer))


def _is_formula(text: str) -> bool:
    """An interval such as [2, 9] and a modulus such as |x| only look like a CSV cell's list."""
    interval = text.startswith("[") and '"' not in text and "'" not in text
    return interval or (text.startswith("|") and text.endswith("|"))


def _blimp_id(row: Row) -> str | None:
    paradigm, pair = row.first("uid"), row.first("pairid", "pair_id")
    return f"{row.label(paradigm)}/{row.label(pair)}" if paradigm and pair else None


def _choices(row: Row) -> tuple[tuple[str, ...], int]:
    if not row.first(*SHOWN[2:]):
        return (), 0
    row.either("choices", "good", "sentence_good")
    if row.first("sentence_good", "sentence_bad"):
        return (row.required("sentence_good"), row.required("sentence_bad")), 0
    if row.first("good", "bad"):
        good, bad = row.required("good"), row.required("bad")
        if good == bad:
            raise row.error("good", "and `bad` are the same text. Change one, or remove the row.")
        return (good, bad), 0
    choices = choices_in(row, "choices")
    correct = right_choice(row, choices)
    if choices.count(choices[correct]) > 1:
        raise row.error("choices", "has the right choice twice. Change one, or remove the row.")
    return choices, correct


def choices_in(row: Row, column: str) -> tuple[str, ...]:
    choices = row.texts(column)
    if len(choices) < 2 or any(map(is_blank, choices)):
        raise row.error(column, "needs two or more, none empty. Write a JSON list, or `a|b` in CSV.")
    return choices


def choice_index(row: Row, column: str, count: int) -> int:
    index = row.integer(column)
    if index is None:
        raise row.missing(column, "Give the right choice's index, counted from 0.")
    if index >= count:
        raise row.error(column, f"is {index}, past the last of {count} choices. Count from 0.")
    return index


def right_choice(row: Row, choices: tuple[str, ...]) -> int:
    """`correct` is an index or a letter. `answer` may also be the choice's own text."""
    column = row.first("correct", "answer", "answers")
    if column is None:
        raise row.missing("correct", "Give the right choice's index, counted from 0.")
    if not isinstance(row.cells[column], str):
        return choice_index(row, column, len(choices))

    written = row.required(column).strip()
    letter = written.strip("().").upper()
    texts = [choice.strip() for choice in choices]
    by_letter = ord(letter) - ord("A") if len(letter) == 1 else -1
    if 0 <= by_letter < len(choices):
        if written in texts and texts.index(written) != by_letter and not row.first("a", "option_a", "choice_a"):
            raise _two_readings(row, column, written)
        return by_letter
    if column != "correct" and written in texts:
        if written.isdecimal() and float(written) < len(choices) and int(written) != texts.index(written):
            raise _two_readings(row, column, written)
        return texts.index(written)
    if column != "correct" and not written.isdecimal():
        raise row.error(column, f"is {written!r}, which is none of the choices. Give the right one's letter.")
    return choice_index(row, column, len(choices))


def _two_readings(row: Row, column: str, written: str) -> Exception:
    return row.error(
        column, f"is {written!r}: one choice's text, and another's place. Give its index from 0 as `correct`."
    )
