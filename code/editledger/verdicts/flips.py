"""The tasks that the edit lost or won against the first reference, with what each of the two replied."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from statistics import fmean

from editledger.errors import LedgerError
from editledger.formats.tasks import read_tasks
from editledger.record.events import Event, Record
from editledger.record.files import Json
from editledger.verdicts.runs import rows_of

MOST = 25
"""In each direction. The raw observations hold the rest."""


@dataclass(frozen=True)
class Flip:
    task: str
    won: bool
    prompt: str
    reference: str | None
    """None where the outcomes came without replies."""
    edit: str | None


def flips(record: Record, start: Event) -> list[Flip]:
    result = record.last("result", run=start.hash)
    if not (result and start.data["arms"]):
        return []
    try:
        rows = rows_of(record, start)
        if looks := result.data["details"].get("looks"):  # imported outcomes go on past the look that decided
            judged = {task["id"] for task in record.rows(start)[: looks[-1]["tasks"]]}
            rows = [row for row in rows if row["task"] in judged]
    except LedgerError:  # a damaged file is among the entry's problems
        return []
    samples: dict[str, dict[str, list[Json]]] = {"reference": {}, "edit": {}}
    for row in rows:
        if row["arm"] in samples:
            samples[row["arm"]].setdefault(row["task"], []).append(row)
    found: dict[bool, list[tuple[str, str | None, str | None]]] = {False: [], True: []}
    for task, theirs in samples["reference"].items():
        if not (ours := samples["edit"].get(task)):
            continue
        if lead := fmean([row["solved"] for row in ours]) - fmean([row["solved"] for row in theirs]):
            found[lead > 0].append((task, _reply(theirs, best=lead < 0), _reply(ours, best=lead > 0)))
    replied = any(reply is not None for own in found.values() for _, reply, _ in own)
    prompts = _prompts(record, start) if replied else {}
    return [Flip(task, won, prompts.get(task, ""), *two) for won, own in found.items() for task, *two in own[:MOST]]


def _reply(samples: list[Json], *, best: bool) -> str | None:
    return (max if best else min)(samples, key=lambda row: row["solved"]).get("reply")


def _prompts(record: Record, start: Event) -> dict[str, str]:
    prompts: dict[str, str] = {}
    if freeze := record.last("freeze"):
        stage = next(own for own in freeze.data["entry"]["stage"] if own["name"] == start.data["stage"])
        frozen = freeze.data["materials"][stage["tasks"]]
        for path, digest in [*list(start.files.items())[1:], (frozen, freeze.files[frozen])]:
            with suppress(LedgerError):
                prompts |= _asked(record.workspace.checked(path, digest), digest)
    return prompts


@lru_cache(8)
def _asked(path: Path, _digest: str) -> dict[str, str]:
    """Most of a ledger's entries share their tasks."""
    return {t.id: t.prompt or (t.messages[-1].get("content") if t.messages else "") or "" for t in read_tasks(path)}
