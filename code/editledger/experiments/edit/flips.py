"""The tasks that the edit lost or won against the first reference, with what each of the two replied."""

import json
from contextlib import suppress
from statistics import fmean

from editledger.errors import LedgerError
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.edit.tasks import tasks_of_run
from editledger.formats.tasks import Task
from editledger.formats.transcripts import Transcript, read_transcripts
from editledger.record.events import Result, Shard, Start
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
    _add_transcripts(record, start, {task: samples[task] for task in (*lost, *won)})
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


def _add_transcripts(record: Record, start: Start, flipped: dict[str, dict[str, list[Json]]]) -> None:
    """Where a harness kept transcripts, they stand for the replies."""
    kept = [
        (arm, shard, path)
        for shard in record.of_run(Shard, start)
        for arm, path in shard.transcripts.items()
        if arm in (REFERENCE, EDIT) and not shard.guardrail
    ]
    for arm, shard, path in kept if flipped else ():
        with suppress(LedgerError):
            for transcript in read_transcripts(record.file(shard, path)):
                for row in flipped.get(transcript.task, {}).get(arm, ()):
                    row["asked"], row["reply"] = _told(transcript)


def _told(transcript: Transcript) -> tuple[str, str]:
    """What was asked, and all that followed."""
    if not transcript.messages:
        return str(transcript.prompt), str(transcript.reply)
    first = next(number for number, turn in enumerate(transcript.messages) if turn["role"] == "assistant")
    turns = []
    for turn in transcript.messages[first:]:
        calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in turn.get("tool_calls") or ()]
        turns.append(f"{turn['role']}: {' '.join(filter(None, [turn.get('content'), *calls]))}")
    return transcript.messages[first - 1].get("content") or "", "\n".join(turns)


def _score(samples: list[Json]) -> float:
    return fmean([row["solved"] for row in samples])


def _flip(name: str, won: bool, samples: dict[str, list[Json]], task: Task | None) -> Flip:
    """Of several samples, the winner's best stands beside the loser's worst."""
    reference, edit = (sorted(samples[arm], key=lambda row: row["solved"]) for arm in (REFERENCE, EDIT))
    theirs, ours = (reference[0], edit[-1]) if won else (reference[-1], edit[0])
    why = (theirs if won else ours).get("unsolved")
    return Flip(name, won, _prompt(task) or ours.get("asked", ""), theirs.get("reply"), ours.get("reply"), why)


def _prompt(task: Task | None) -> str:
    if task and task.messages:
        return task.messages[-1].get("content") or ""
    return (task and task.prompt) or ""
