"""The tasks that the edit lost or won against the first reference, with what each of the two replied."""

from statistics import fmean

from editledger.errors import LedgerError
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.edit.tasks import tasks_of_run
from editledger.formats.tasks import Task
from editledger.record.events import Result, Start
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.runs import plan_of, rows_of
from editledger.record.view import Flip
from editledger.schema.arms import EDIT, REFERENCE

MOST = 25
"""In each direction. The raw observations hold the rest."""


def flips(record: Record, entry: EditEntry, start: Start) -> list[Flip]:
    if entry.stage_named(start.stage).metric != "solved":
        return []
    try:
        samples = _judged_samples(record, start)
    except LedgerError:  # a damaged file is among the entry's problems
        return []
    leads = {task: _score(own[EDIT]) - _score(own[REFERENCE]) for task, own in samples.items() if len(own) == 2}
    lost = [task for task, lead in leads.items() if lead < 0][:MOST]
    won = [task for task, lead in leads.items() if lead > 0][:MOST]
    replied = any("reply" in samples[task][EDIT][0] for task in (*lost, *won))
    try:
        tasks = tasks_of_run(record, entry.stage_named(start.stage), start) if replied else {}
    except LedgerError:
        tasks = {}
    return [_flip(task, leads[task] > 0, samples[task], tasks.get(task)) for task in (*lost, *won)]


def _judged_samples(record: Record, start: Start) -> dict[str, dict[str, list[Json]]]:
    """By task and arm. Imported outcomes go on past the look that decided."""
    looks = record.of_run(Result, start)[0].details.get("looks")
    judged = {task.id for task in plan_of(record, start)[: looks[-1]["tasks"]]} if looks else None
    samples: dict[str, dict[str, list[Json]]] = {}
    for row in rows_of(record, start):
        if row["arm"] in (REFERENCE, EDIT) and (judged is None or row["task"] in judged):
            samples.setdefault(row["task"], {}).setdefault(row["arm"], []).append(row)
    return samples


def _score(samples: list[Json]) -> float:
    return fmean([row["solved"] for row in samples])


def _flip(name: str, won: bool, samples: dict[str, list[Json]], task: Task | None) -> Flip:
    """Of several samples, the winner's best stands beside the loser's worst."""
    reference, edit = (sorted(samples[arm], key=lambda row: row["solved"]) for arm in (REFERENCE, EDIT))
    theirs, ours = (reference[0], edit[-1]) if won else (reference[-1], edit[0])
    why = (theirs if won else ours).get("unsolved")
    return Flip(name, won, _prompt(task), theirs.get("reply"), ours.get("reply"), why)


def _prompt(task: Task | None) -> str:
    if task and task.messages:
        return task.messages[-1].get("content") or ""
    return (task and task.prompt) or ""
