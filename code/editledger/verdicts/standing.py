"""Where an entry stands, from a few of its events. `list` needs nothing else, so this imports little."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from editledger.errors import LedgerError
from editledger.formats.toml import load_toml
from editledger.record.events import Event, Record
from editledger.record.files import Json

KINDS = frozenset({"freeze", "start", "import", "result", "error", "withdraw", "promote"})


@dataclass(frozen=True)
class Standing:
    name: str
    state: str
    """draft, frozen, running, screened, done, champion or withdrawn."""
    verdict: str | None
    labels: list[str]
    """What qualifies the verdict, such as imported, retrospective or reused."""
    kind: str
    title: str
    author: str
    model: str
    due: str | None
    """The stage that `run` would run."""
    next: str | None
    """The command to run next."""


def spec_of(record: Record) -> Json:
    """The entry as frozen. For a draft, whatever can be read of it."""
    if freeze := record.last("freeze"):
        return dict(freeze.data["entry"])
    try:
        return load_toml(record.workspace.path(f"{record.folder}/entry.toml"))
    except LedgerError:
        return {}


def results(record: Record) -> dict[str, Event]:
    """Each finished stage's result. Replicates stand beside these and never replace one."""
    found: dict[str, Event] = {}
    for event in record.all("result", replicate=False):
        found.setdefault(event.data["stage"], event)
    return found


def ending(record: Record, start: Event) -> Event | None:
    return record.last("result", run=start.hash) or record.last("error", run=start.hash, invalid=True)


def open_run(record: Record, stage: str, *, replicate: bool = False) -> Event | None:
    start = record.last("start", stage=stage, replicate=replicate)
    return start if start and not ending(record, start) else None


def standing(record: Record) -> Standing:
    spec, finished = spec_of(record), results(record)
    latest = next(reversed(finished.values()), None)
    verdict = latest.data["verdict"] if latest else None
    labels = list(dict.fromkeys(label for event in reversed(finished.values()) for label in event.data["labels"]))
    state, due, command = "draft", None, f"freeze {record.name}"
    if freeze := record.last("freeze"):
        stages = ["assay"] if spec.get("assay") else [stage["name"] for stage in spec["stage"]]
        due = next((s for s in stages if s not in finished), None) if verdict in (None, "advances") else None
        state, command = "done", ""
        if due:
            start = open_run(record, due)
            state, command = (
                "running" if start else "screened" if finished else "frozen",
                _to_run(record, freeze, due, start),
            )
            if not start and record.last("start", stage=due, replicate=False):
                verdict, labels = "invalid", []
        elif verdict == "confirmed" and "retrospective" not in labels:
            state, command = ("champion", "") if record.last("promote") else ("done", f"promote {record.name}")
    if record.last("withdraw"):
        state, due, command = "withdrawn", None, ""
    base = spec.get("base")
    return Standing(
        name=record.name,
        state=state,
        verdict=verdict,
        labels=labels,
        kind="assay" if spec.get("assay") else "edit",
        title=str(spec.get("title", "")),
        author=str(spec.get("author", "")),
        model=str(base.get("model", "")) if isinstance(base, dict) else "",
        due=due,
        next=f"editledger {command}" if command else None,
    )


def _to_run(record: Record, freeze: Event, stage: str, start: Event | None) -> str:
    if start and start.data["source"] == "imported":
        arms = [arm for arm in start.data["arms"] if not record.last("import", run=start.hash, arm=arm)]
        batch, arm = shlex.quote(start.data["batch"]), (arms or start.data["arms"])[0]
    elif stage in freeze.data.get("outside", ()):
        batch, arm = "BATCH", "reference"
    else:
        return f"run {record.name}"
    return f"import {record.name} --stage {stage} --batch {batch} --arm {arm} FILE"


def promotions(records: Iterable[Record]) -> dict[tuple[str, int], list[Event]]:
    """By the base's hash and the generation. More than one is a conflict, which withdrawing settles."""
    found: dict[tuple[str, int], list[Event]] = {}
    for record in records:
        if (event := record.last("promote")) and not record.last("withdraw"):
            found.setdefault((event.data["base"], event.data["generation"]), []).append(event)
    return found


def current_generation(records: Iterable[Record], base: str) -> int:
    return max((generation for digest, generation in promotions(records) if digest == base), default=0)
