"""Task sets: prompts to answer, choices to rank, or ids for another harness."""

from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from editledger.errors import BadInput
from editledger.formats.content import fingerprint, squeeze
from editledger.formats.messages import Message, read_messages
from editledger.formats.rows import FirstSeen, Row, is_blank
from editledger.formats.tables import read_rows

_SHOWN = ("prompt", "messages", "choices", "good", "bad", "sentence_good", "sentence_bad")
_JUDGED = ("answer", "answers", "correct", "scorer", "max_tokens")
_COLUMNS = ("id", *_SHOWN[:5], *_JUDGED, *_SHOWN[5:], "instance_id", "group")
_KINDS = {"generation": "a prompt to answer", "choice": "choices", "outside": "no prompt and no choices"}


@dataclass(frozen=True)
class Task:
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

    @property
    def kind(self) -> Literal["generation", "choice", "outside"]:
        if self.choices:
            return "choice"
        return "outside" if self.prompt is None and self.messages is None else "generation"

    @cached_property
    def content(self) -> str:
        """What the model is shown, so that a task is known again under another id."""
        if self.kind == "outside":
            return fingerprint("outside", self.id)
        turns = self.messages or ({"role": "user", "content": self.prompt},)
        shown = [turn | {"content": squeeze(turn.get("content") or "")} for turn in turns]
        return fingerprint(shown, sorted(map(squeeze, self.choices)))


def read_tasks(path: Path) -> list[Task]:
    tasks: list[Task] = []
    ids = FirstSeen("id")
    for row in read_rows(path, _COLUMNS):
        task = _task(row)
        if tasks and task.kind != tasks[0].kind:
            raise BadInput(
                f"{row.where}: this task has {_KINDS[task.kind]}, but the first has {_KINDS[tasks[0].kind]}. "
                "Fill in `prompt` or `choices` alike, or keep each kind of task in its own file."
            )
        ids.add(task.id, row, task.content)
        tasks.append(task)
    return tasks


def _task(row: Row) -> Task:
    named_by = row.first("id", "instance_id")
    name, group = row.label("id", "instance_id") or _blimp_id(row), row.label("group")
    if not row.first(*_SHOWN):
        # A mistyped column must not turn a task into one for another harness.
        mistyped = "prompt" not in row.cells and get_close_matches("prompt", row.cells, cutoff=0.8)
        if name is None or mistyped:
            raise row.missing("prompt", "Give `prompt`, `messages` or `choices`, or just an `id`.")
        return Task(id=name, group=group, extra=row.others([named_by, "group"]))

    chat = row.either("prompt", "messages") == "messages"
    choices, correct = _choices(row)
    if chat and choices:
        raise row.error("messages", "cannot go with choices. Give their context as `prompt`.")
    answers = row.texts(row.either("answers", "answer") or "answers")
    task = Task(
        group=group,
        prompt=row.text("prompt"),
        messages=read_messages(row, "messages", row.parsed("messages")) if chat else None,
        answers=tuple(answer.strip() for answer in answers if not is_blank(answer)),
        choices=choices,
        correct=correct,
        scorer=row.label("scorer"),
        max_tokens=row.integer("max_tokens", least=1),
        extra=row.others([named_by, "id", "group", *_SHOWN, *_JUDGED]),
    )
    return replace(task, id=name or task.content)


def _blimp_id(row: Row) -> str | None:
    paradigm, pair = row.first("uid"), row.first("pairid", "pair_id")
    return f"{row.label(paradigm)}/{row.label(pair)}" if paradigm and pair else None


def _choices(row: Row) -> tuple[tuple[str, ...], int]:
    row.either("choices", "good", "sentence_good")
    if row.first("sentence_good", "sentence_bad"):
        return (row.required("sentence_good"), row.required("sentence_bad")), 0
    if row.first("good", "bad"):
        if (good := row.required("good")) == (bad := row.required("bad")):
            raise row.error("good", "and `bad` are the same text. Change one, or remove the row.")
        return (good, bad), 0
    if not row.first("choices"):
        return (), 0
    choices, correct = row.texts("choices"), row.integer("correct")
    if len(choices) < 2 or any(map(is_blank, choices)):
        raise row.error("choices", "needs two or more, none empty. Write a JSON list, or `a|b` in CSV.")
    if correct is None:
        raise row.missing("correct", "Give the right choice's index, counted from 0.")
    if correct >= len(choices):
        raise row.error("correct", f"is {correct}, past the last of {len(choices)} choices. Count from 0.")
    if choices.count(choices[correct]) > 1:
        raise row.error("choices", "has the right choice twice. Change one, or remove the row.")
    return choices, correct
