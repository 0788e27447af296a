"""tasks: how a task file is read and how replies would be marked, with no workspace and no model."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from editledger.errors import BadInput, suggest
from editledger.formats.functions import load_function
from editledger.formats.rows import Row, column_name
from editledger.formats.tables import read_text
from editledger.formats.tasks import Task, settle
from editledger.formats.tasks.report import ReadTask, TaskFile
from editledger.schema.tasks import SCORERS, TaskSettings
from editledger.scoring.checks import check_solvable, is_marked
from editledger.scoring.scorers import BUILT_IN, Scorer, mark, own_mark


def tasks(
    file: str | PathLike[str],
    *,
    scorer: str | None = None,
    replies: str | None = None,
    columns: Mapping[str, str] | None = None,
    shape: str | None = None,
) -> TaskFile:
    """Read a task file as a stage would.

    `scorer` is a built-in one or path/to/scorer.py:score. `replies` is a column to mark, in which a dot reaches into
    an object. `columns` and `shape` are as in a stage.
    """
    own_scorer = _own_scorer(scorer) if scorer and scorer not in SCORERS else None
    written: dict[str, Any] = {"columns": dict(columns or {}), "shape": shape}
    if scorer:
        written["scorer"] = "own.py:score" if own_scorer else scorer
    try:
        settings = TaskSettings.model_validate(written)
    except ValidationError as error:
        fault = error.errors()[0]
        raise BadInput(f"`{fault['loc'][0]}` cannot have {fault['input']!r}. {fault['msg']}.") from None

    settled = settle(Path(file), settings, reserved=[replies] if replies else [])
    read, settings, remarks = settled.tasks, settled.settings, settled.remarks
    kind = read[0].kind
    marked = kind == "generation" and any(is_marked(task, settings.scorer) for task in read)
    check_solvable(read, settings.scorer, str(file), "solved" if marked or replies else "tokens")
    if kind == "generation" and not marked:
        remarks.append('No task has answers. Give the stage `answers` or a scorer, or a metric such as "tokens".')
    if replies and kind != "generation":
        raise BadInput(f"{file} has {kind} tasks, which have no replies to mark. Drop --replies.")

    shown = []
    for task, row in zip(read, settled.rows, strict=True):
        reply = _reply(row, replies) if replies else None
        solved = None if reply is None else _solved(task, reply, task.scorer or settings.scorer, own_scorer)
        shown.append(_shown(task, reply, solved))
    return TaskFile(
        file=str(file),
        kind=kind,
        count=len(read),
        shape=settings.shape or "plain",
        columns={str(ours): theirs for ours, theirs in settings.columns.items()},
        scorer=(scorer or settings.scorer) if marked else None,
        remarks=remarks,
        tasks=shown,
        solved=sum(task.solved or 0 for task in shown) if replies else None,
    )


def _own_scorer(reference: str) -> Scorer:
    path, _, name = reference.rpartition(":")
    if not path.endswith(".py"):
        raise BadInput(
            f"{reference!r} is no built-in scorer, nor your own as scorer.py:score. {suggest(reference, SCORERS)}"
        )
    return load_function(f"{Path(path).name}:{name}", read_text(Path(path)).encode())


def _reply(row: Row, column: str) -> str:
    value = row.reach(column)
    if isinstance(value, dict):
        inner = [f"{column}.{key}" for key, part in value.items() if isinstance(part, str)]
        raise row.error(column, f"is an object. Name the reply inside it with a dot. {suggest(column, inner)}")
    if value is None and column_name(column) not in row.cells:
        raise row.missing(column_name(column), "Give --replies the column that holds the replies.")
    return row.as_text(column, "" if value is None else value)


def _solved(task: Task, reply: str, scorer: str, own_scorer: Scorer | None) -> float:
    marked = own_mark(own_scorer, task, reply) if own_scorer and scorer not in BUILT_IN else mark(scorer, task, reply)
    return bool(marked.correct) if marked.correct in (0, 1) else marked.correct


def _shown(task: Task, reply: str | None, solved: float | None) -> ReadTask:
    if task.kind == "generation":
        return ReadTask(task.id, task.prompt, task.messages, task.answers, reply=reply, solved=solved)
    if task.kind == "choice":
        return ReadTask(
            task.id, task.prompt, choices=task.choices, correct=task.correct, continuation=task.continuation
        )
    return ReadTask(task.id, task.prompt, continuation=task.continuation)
