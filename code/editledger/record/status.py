"""Where an entry stands, from a few of its events. `list` needs nothing else, so this imports little."""

import os
import shlex
from dataclasses import dataclass

from editledger.errors import LedgerError
from editledger.formats.toml import load_toml
from editledger.record.events import Failure, Freeze, Import, Placebos, Promotion, Result, Start, Withdrawal
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.runs import open_run, results, starts

STATUS_EVENTS = (Freeze, Start, Import, Result, Failure, Withdrawal, Promotion, Placebos)


@dataclass(frozen=True)
class Progress:
    """How far an entry has come."""

    state: str
    """draft, frozen, running, screened, done, champion or withdrawn."""
    verdict: str | None
    labels: list[str]
    """What qualifies the verdict, such as imported, retrospective or reused."""
    due: str | None
    """The stage that `run` would run."""
    next: str | None
    """The command to run next."""


@dataclass(frozen=True)
class Status(Progress):
    """An entry's line in `list`."""

    name: str
    kind: str
    title: str
    author: str
    model: str
    doubts: list[str]
    """What undermines it as a champion, or a champion that it stacks on."""


def spec_of(record: Record) -> Json:
    """The entry as frozen. For a draft, whatever can be read of it."""
    if record.freeze:
        return dict(record.freeze.entry)
    try:
        return load_toml(record.workspace.path(f"{record.folder}/entry.toml"))
    except LedgerError:
        return {}


def model_of(spec: Json) -> str:
    base = spec.get("base")
    return str(base.get("model", "")) if isinstance(base, dict) else ""


def progress(record: Record) -> Progress:
    finished = results(record)
    newest_first = list(reversed(finished.values()))
    verdict = newest_first[0].verdict if finished else None
    labels = list(dict.fromkeys(label for result in newest_first for label in result.labels))

    due = None
    if record.freeze and verdict in (None, "advances"):
        due = next((stage for stage in record.freeze.stages if stage not in finished), None)
    start = open_run(record, due) if due else None
    if due and not start and starts(record, due):
        verdict, labels = "invalid", []

    if record.withdrawn:
        return Progress("withdrawn", verdict, labels, None, None)
    if not record.freeze:
        return Progress("draft", None, [], None, f"editledger freeze {record.name}")
    if due:
        waiting = "screened" if finished else "frozen"
        return Progress("running" if start else waiting, verdict, labels, due, _to_run(record, due, start))
    if record.last(Promotion):
        return Progress("champion", verdict, labels, None, None)
    return Progress("done", verdict, labels, None, None)


def _to_run(record: Record, stage: str, start: Start | None) -> str:
    if start and start.source == "imported":
        batch = shlex.quote(start.batch)
        return f"editledger import {record.name} --stage {stage} --batch {batch} {_awaited(record, start)} FILE"
    if stage in record.frozen.outside:
        return f"editledger import {record.name} --stage {stage} --batch BATCH --arm reference FILE"
    served = any(own["name"] == stage and own["server"] for own in record.frozen.entry.get("stage", ()))
    if served and not os.environ.get("EDITLEDGER_SERVER"):
        return f"editledger run {record.name} --server URL"
    return f"editledger run {record.name}"


def _awaited(record: Record, start: Start) -> str:
    """The options of the next import: the stage's arms, then guardrails that cannot run here, then placebos."""
    wanted: list[tuple[str | None, str]] = [(None, arm) for arm in start.arms]
    for name, guardrail in record.frozen.guardrails.items():
        if guardrail["outside"]:
            wanted += [(name, arm) for arm in guardrail["arms"]]
    wanted += [(None, arm) for placebos in record.all(Placebos) for arm in placebos.arms]
    imported = {(event.guardrail, event.arm) for event in record.of_run(Import, start)}
    owner, arm = next((part for part in wanted if part not in imported), wanted[0])
    return f"--guardrail {owner} --arm {arm}" if owner else f"--arm {arm}"
