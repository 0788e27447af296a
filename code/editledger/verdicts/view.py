"""The one view of an entry, from which the terminal, Markdown, JSON and the site are all drawn."""

from dataclasses import dataclass, replace

from editledger.record.events import Event, Record
from editledger.record.files import Json
from editledger.schema.measures import Measure, Measures
from editledger.verdicts.flips import Flip, flips
from editledger.verdicts.predictions import Scored, score
from editledger.verdicts.runs import frozen_entry, measures_of, observations
from editledger.verdicts.standing import Standing, ending, results, standing
from editledger.verdicts.written import as_written


@dataclass(frozen=True)
class Run:
    stage: str
    batch: str
    replicate: bool
    source: str
    """local, imported, or the kind of server or harness."""
    evaluation_set: str
    """A hash of the planned tasks. Gains can be set side by side only where it is the same."""
    arms: list[str]
    started: str
    ended: str | None
    verdict: str | None
    rule: str | None
    labels: list[str]
    measures: Measures
    details: Json
    errors: list[str]
    probes: list[Json]
    """The proofs that each arm was live."""
    imports: list[Json]
    environment: Json
    files: list[str]
    flips: list[Flip]
    """The first tasks lost and won against the first reference."""


@dataclass(frozen=True)
class Moment:
    time: str
    kind: str
    file: str
    about: Json
    """The event's stage, batch, arm, verdict and the like, where it has them."""


@dataclass(frozen=True)
class View(Standing):
    spec: Json
    measures: Measures
    predictions: list[Scored]
    runs: list[Run]
    fit: Json | None
    build: Json | None
    pretest: Json | None
    sweeps: list[Json]
    freeze: Json | None
    notes: list[Json]
    """Notes and the withdrawal, each with its time and whether it came after the freeze."""
    timeline: list[Moment]
    problems: list[str]
    """Why the entry fails verification."""
    written: str
    """entry.toml itself. Empty if it cannot be read, or is no longer what was frozen."""
    mistake: str | None
    """Why a draft's entry.toml is not valid."""


def view(record: Record, problems: list[str]) -> View:
    freeze, entry = record.last("freeze"), frozen_entry(record)
    fit, build, pretest = (_preparation(record, kind) for kind in ("fit", "build", "pretest"))
    measures, foreseen = Measures(), Measures()
    for event in (*results(record).values(), *([pretest] if pretest else [])):
        measures |= measures_of(event)
        if "retrospective" not in event.data.get("labels", ()):
            foreseen |= measures_of(event)
    pinned = freeze.data["pinned"] if freeze else {}
    text = as_written(record)
    return View(
        **vars(replace(standing(record), model=text.model)),
        spec=text.spec,
        measures=measures,
        predictions=[score(p, foreseen, pinned.get(str(i))) for i, p in enumerate(entry.prediction if entry else [])],
        runs=[_run(record, start) for start in record.all("start")],
        fit=_dated(fit),
        build=_dated(build),
        pretest=_dated(pretest),
        sweeps=[_dated(event) or {} for event in record.all("sweep")],
        freeze=_dated(freeze),
        notes=[
            {
                **event.data,
                "kind": event.kind,
                "time": event.time,
                "later": bool(freeze and event.time > freeze.time),
            }
            for event in record.events
            if event.kind in ("note", "withdraw")
        ],
        timeline=[_moment(event) for event in record.events if event.kind != "shard"],
        problems=problems,
        written=text.toml,
        mistake=text.mistake,
    )


def _moment(event: Event) -> Moment:
    keys = ("stage", "batch", "arm", "verdict", "replicate", "invalid", "block", "generation", "when", "correction")
    return Moment(event.time, event.kind, event.path, {key: event.data[key] for key in keys if key in event.data})


def _preparation(record: Record, kind: str) -> Event | None:
    """The event that the freeze names; for a draft, the latest."""
    if freeze := record.last("freeze"):
        return next((event for event in record.all(kind) if event.hash == freeze.data[kind]), None)
    return record.last(kind)


def _dated(event: Event | None) -> Json | None:
    if not event:
        return None
    data = {key: value for key, value in event.data.items() if key not in ("tasks", "entry", "sketch")}
    return {**data, "time": event.time, "files": event.files}


def _run(record: Record, start: Event) -> Run:
    end, about = ending(record, start), start.data
    result = end.data if end and end.kind == "result" else {}
    raw = [start, *record.all("selection", run=start.hash), *observations(record, start)]
    return Run(
        **{key: about[key] for key in ("stage", "batch", "replicate", "source", "evaluation_set", "arms")},
        started=start.time,
        ended=end.time if end else None,
        verdict=result.get("verdict", "invalid" if end else None),
        rule=result.get("rule"),
        labels=(result or about)["labels"],
        measures={name: Measure(**measure) for name, measure in result.get("measures", {}).items()},
        details=result.get("details", {}),
        errors=[event.data["message"] for event in record.all("error", run=start.hash)],
        probes=[event.data for event in record.all("probe", run=start.hash)],
        imports=[event.data for event in record.all("import", run=start.hash)],
        environment=next((e.data["environment"] for e in reversed(raw) if "environment" in e.data), {}),
        files=[path for event in raw for path in event.files],
        flips=flips(record, start) if result else [],
    )
