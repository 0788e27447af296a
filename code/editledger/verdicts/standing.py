"""Where an entry stands, from a few of its events. `list` needs nothing else, so this imports little."""

from collections.abc import Iterable
from dataclasses import dataclass

from editledger.errors import LedgerError
from editledger.formats.toml import load_toml
from editledger.record.events import Event, Record
from editledger.record.files import Json

KINDS = frozenset({"freeze", "start", "result", "error", "withdraw", "promote"})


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
    verdict, labels = (latest.data["verdict"], latest.data["labels"]) if latest else (None, [])
    state, due, command = "draft", None, "freeze"
    if record.last("freeze"):
        stages = ["assay"] if spec.get("assay") else [stage["name"] for stage in spec["stage"]]
        due = next((s for s in stages if s not in finished), None) if verdict in (None, "advances") else None
        state, command = ("screened" if finished else "frozen", "run") if due else ("done", "")
        if due and (start := record.last("start", stage=due, replicate=False)):
            if ending(record, start):
                verdict, labels = "invalid", []
            else:
                state, command = "running", "import" if start.data["source"] == "imported" else "run"
        if verdict == "confirmed" and "retrospective" not in labels:
            state, command = ("champion", "") if record.last("promote") else ("done", "promote")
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
        next=f"editledger {command} {record.name}" if command else None,
    )


def promotions(records: Iterable[Record]) -> dict[tuple[str, int], list[Event]]:
    """By the base's hash and the generation. More than one is a conflict, which withdrawing settles."""
    found: dict[tuple[str, int], list[Event]] = {}
    for record in records:
        if (event := record.last("promote")) and not record.last("withdraw"):
            found.setdefault((event.data["base"], event.data["generation"]), []).append(event)
    return found


def current_generation(records: Iterable[Record], base: str) -> int:
    return max((generation for digest, generation in promotions(records) if digest == base), default=0)
