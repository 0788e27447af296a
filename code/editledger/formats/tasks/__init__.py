"""Task sets: prompts to answer, choices to rank, texts to predict, or ids for another harness."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from editledger.errors import BadInput, some
from editledger.formats.content import squeeze
from editledger.formats.facts import KINDS, as_task_rows, holds_facts
from editledger.formats.replies import is_lettered
from editledger.formats.rows import Row, as_number, shown
from editledger.formats.tasks.columns import is_renamed, renamed, usual_columns
from editledger.formats.tasks.layouts import task_rows
from editledger.formats.tasks.passages import read_passages
from editledger.formats.tasks.shapes import SHAPES
from editledger.formats.tasks.task import IDS, Task, no_prompt, task_fields

if TYPE_CHECKING:
    from editledger.schema.tasks import TaskSettings

__all__ = ["Settled", "Task", "asked", "read_passages", "read_tasks", "settle"]

S = TypeVar("S", bound="TaskSettings")

_KINDS = {
    "generation": "a prompt to answer",
    "choice": "choices",
    "text": "a text to score",
    "outside": "no prompt and no choices",
}


@dataclass(frozen=True)
class Settled(Generic[S]):
    """A task file as the freeze fixes it."""

    settings: S
    """The author's, with what the file decided filled in."""
    tasks: list[Task]
    remarks: list[str]
    """Sentences on what was decided, and on what was left out."""
    rows: list[Row]
    """The row of each task."""


def read_tasks(path: Path, settings: "TaskSettings | None" = None) -> list[Task]:
    """The file's tasks, all of one kind. With a stage's settings, they are exactly the stage's."""
    if settings is None:
        rows = task_rows(path)
        if holds_facts(rows[0]):
            rows = as_task_rows(rows, "facts")
        columns = usual_columns(rows[0], {})
        rows = [renamed(row, columns) for row in rows]
        return _distinct(rows, _shape_of(rows), named_repeats=True)[0]
    return settle(path, settings).tasks


def read_frozen(path: Path, settings: "TaskSettings") -> list[Task]:
    """Format 1 froze no shape: it guessed no column, and kept a repeat that had an id of its own."""
    if settings.shape is None:
        return _distinct(task_rows(path), "plain", named_repeats=True)[0]
    return read_tasks(path, settings)


def settle(path: Path, settings: S, *, reserved: Collection[str] = ()) -> Settled[S]:
    """Reads the file, and decides from it whatever the author left out. No `reserved` column is taken by its name."""
    given = {str(ours): theirs for ours, theirs in settings.columns.items()}
    rows = task_rows(path, given.values())
    shape: str | None = settings.shape
    harnessed = getattr(settings, "harness", None)
    if shape is None and harnessed and rows[0].first(*IDS):
        shape = "plain"  # the harness reads the other columns itself
    if shape is None and not given and holds_facts(rows[0]):
        shape = settings.shape_of_facts
    if shape in KINDS:
        rows = as_task_rows(rows, shape)
    columns = usual_columns(rows[0], given, reserved)
    if shape == "plain":
        columns = given
    rows = [renamed(row, columns) for row in rows]
    shape = shape or _shape_of(rows)
    if shape == "plain" and columns != given:
        shape = "questions"  # so that `plain` always means that no name was guessed
    tasks, kept = _distinct(rows, shape, named_repeats=False)

    remarks = []
    if tasks[0].kind == "outside" and not harnessed:
        if settings.shape is None and rows[0].first("answer", "answers"):
            raise rows[0].missing(
                "prompt",
                'Name the question with columns = { prompt = "..." }, or set shape = "plain" for another harness.',
            )
        remarks.append("The tasks have ids and no prompt, so only another harness can run them.")
    if guessed := [f"`{ours}` from `{theirs}`" for ours, theirs in columns.items() if ours not in given]:
        remarks.append(f"Taken by their usual names: {', '.join(guessed)}. Set `columns` to take others.")
    if SHAPES[shape].remark:
        remarks.append(SHAPES[shape].remark)
    if len(kept) < len(rows):
        remarks.append(_repeats_remark(rows, kept))
    decided: dict[str, object] = {"shape": shape, "columns": columns}
    if tasks[0].kind == "generation":
        _refuse_semicolon_lists(kept)
        if settings.answers:
            tasks = [task if task.answers else replace(task, answers=tuple(settings.answers)) for task in tasks]
        if "scorer" not in settings.model_fields_set or settings.scorer == "closed":
            scorer, reason = _scorer_for(tasks, shape, is_renamed(kept[0]))
            decided["scorer"] = "closed-contains" if (settings.scorer, scorer) == ("closed", "contains") else scorer
            remarks += [f"The scorer is `{scorer}`, since {reason}."] if reason else []
    return Settled(settings.model_copy(update=decided), tasks, remarks, kept)


def _shape_of(rows: list[Row]) -> str:
    name = next(name for name, shape in SHAPES.items() if shape.fits(rows[0]))
    if name in ("questions", "plain") and any(map(SHAPES["worked"].fits, rows)):
        return "worked"
    return name


def _scorer_for(tasks: list[Task], shape: str, questions: bool) -> tuple[str, str]:
    """A scorer, and the reason if it is not the default."""
    answers = [answer for task in tasks for answer in task.answers]
    if answers and all(is_lettered(task.answers, asked(task)) for task in tasks):
        return "letter", "every answer is the letter of an option in its prompt"
    if shape == "worked" or any(re.search(r"\\(d?frac|sqrt|pi)(?![a-z])", answer) for answer in answers):
        return "number", "the answers are numbers or formulas"
    if questions and answers and all(_is_number(answer) for answer in answers):
        return "number", "every answer is a number"
    return "contains", ""


def _is_number(answer: str) -> bool:
    return answer[-1].isdigit() and as_number(answer.replace(",", "")) is not None


def asked(task: Task) -> str:
    """The prompt, or a conversation's last turn."""
    return str(task.messages[-1]["content"]) if task.messages else task.prompt or ""


def _refuse_semicolon_lists(rows: list[Row]) -> None:
    for row in rows:
        cell = row.cells.get("answers")
        if not row.typed and cell and ";" in cell and row.texts("answers") == (cell,):
            raise row.error(
                "answers",
                f"is {shown(cell)}, which may be one answer or several. "
                "Separate several with |, or write one that holds a semicolon as a JSON list.",
            )


def _repeats_remark(rows: list[Row], kept: list[Row]) -> str:
    stays = set(map(id, kept))
    lines = [str(row.line) for row in rows if id(row) not in stays]
    if len(lines) == 1:
        return f"1 row repeats an earlier task and is left out: {rows[0].unit} {lines[0]}."
    return f"{len(lines)} rows repeat earlier tasks and are left out: {rows[0].unit}s {some(lines)}."


def _distinct(rows: list[Row], shape: str, *, named_repeats: bool) -> tuple[list[Task], list[Row]]:
    """Each task once, and its row. With `named_repeats`, rows that differ only in their ids stay apart."""
    by_id: dict[str, tuple[Task, Row]] = {}
    by_content: dict[str, Task] = {}
    kind = None
    for row in rows:
        task = _task(row, shape)
        kind = kind or task.kind
        if task.kind != kind:
            raise BadInput(
                f"{row.where}: this task has {_KINDS[task.kind]}, but the first has {_KINDS[kind]}. "
                "Fill in `prompt` or `choices` alike, or keep each kind of task in its own file."
            )
        if task.known_by and task.content in by_content and not _shows_the_same(task, by_content[task.content]):
            task = replace(task, known_by=None)
        content = task.content
        task = task if task.id else _named(task, content)
        if task.id in by_id:
            _require_repeat(task, row, *by_id[task.id])
            continue
        earlier = by_content.setdefault(content, task)
        if earlier is task or named_repeats or replace(task, id=earlier.id) != earlier:
            by_id[task.id] = task, row
    return [task for task, _ in by_id.values()], [row for _, row in by_id.values()]


def _named(task: Task, content: str) -> Task:
    named = replace(task, id=content)
    vars(named)["content"] = content  # hashing is a third of the time that reading takes
    return named


def _task(row: Row, shape: str) -> Task:
    fields = task_fields(row, **SHAPES[shape].fields(row))
    if shape in ("lettered", "text") and not is_renamed(row):
        fields["known_by"] = row.text("prompt")  # a fit or a stage that read only `prompt` has used this task
    task = Task(**fields)
    # A mistyped column must not turn a task into one for another harness.
    if task.kind == "outside" and "prompt" not in row.cells and get_close_matches("prompt", row.cells, cutoff=0.8):
        raise no_prompt(row)
    return task


def _shows_the_same(task: Task, other: Task) -> bool:
    return replace(task, known_by=None).content == replace(other, known_by=None).content


def _judged(task: Task) -> object:
    right = squeeze(task.choices[task.correct]) if task.choices else None
    return sorted(task.answers), right, task.scorer, task.max_tokens


def _require_repeat(task: Task, row: Row, earlier: Task, earlier_row: Row) -> None:
    if task.content != earlier.content or (task.kind == "outside" and task != earlier):
        raise BadInput(
            f"{row.where}: `id` {shown(task.id)} is already on {earlier_row.place}. "
            "Remove one of the rows, or give each its own `id`."
        )
    if _judged(task) != _judged(earlier):
        raise BadInput(
            f"{row.where}: this task is already on {earlier_row.place}, where it is marked differently. "
            "Remove one of the rows."
        )
