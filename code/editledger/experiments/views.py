"""An entry's events, gathered into its view, and its view as a story."""

from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from editledger.experiments.entry_text import entry_text
from editledger.experiments.programme import Programme
from editledger.experiments.registry import frozen_entry, frozen_kind, kind_named
from editledger.record.events import (
    Build,
    Event,
    Failure,
    Fit,
    Import,
    Measurement,
    Note,
    Placebos,
    Pretest,
    Probe,
    Promotion,
    Restart,
    Result,
    Search,
    Selection,
    Shard,
    Start,
    Sweep,
    Withdrawal,
)
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.predictions import Scored, score
from editledger.record.runs import ending, measures_of, results
from editledger.record.status import model_of
from editledger.record.view import Flip, Moment, Run, View
from editledger.schema.entry import Entry
from editledger.schema.measures import Measure, Measures

if TYPE_CHECKING:
    from editledger.pages.teller import Teller

Step = TypeVar("Step", Fit, Build, Pretest)
_MOMENT = (
    "stage",
    "batch",
    "arm",
    "verdict",
    "replicate",
    "invalid",
    "selected",
    "generation",
    "when",
    "correction",
    "guardrail",
)
_BULKY = ("tasks", "entry", "sketch")


class EntryView(View):
    """A view that a notebook shows as its summary."""

    def _repr_html_(self) -> str:
        from editledger.pages.html import render
        from editledger.pages.story import story

        return render("summary.html", story=story(self, teller_of(self))).decode()


def view(record: Record, problems: list[str], programme: Programme | None = None) -> View:
    programme = programme or Programme(record.workspace)
    freeze = record.freeze
    entry = frozen_entry(record) if freeze else None
    pretest = _step(record, Pretest, freeze.pretest if freeze else None)
    finished = list(results(record).values())
    foreseen = [result for result in finished if "retrospective" not in result.labels]
    selection = record.last(Selection)
    text = entry_text(record)
    status = replace(programme.status(record), model=model_of(text.spec))
    if problems or text.mistake:
        status = replace(status, next=None)
    promotion = record.last(Promotion)
    return EntryView(
        **vars(status),
        experiment=freeze.experiment if freeze else text.experiment,
        spec=text.spec,
        measures=_measures(finished, pretest),
        predictions=_scored(record, entry, _measures(foreseen, pretest)),
        runs=[_run(record, entry, start, sound=not problems) for start in record.all(Start)],
        fit=_dated(_step(record, Fit, freeze.fit if freeze else None)),
        build=_dated(_step(record, Build, freeze.build if freeze else None)),
        pretest=_dated(pretest),
        sweeps=[_dated(sweep) or {} for sweep in record.all(Sweep)],
        searches=[_dated(batch) or {} for batch in record.all(Search)],
        freeze=_dated(freeze),
        notes=[_note(record, event) for event in record.events if isinstance(event, Note | Withdrawal)],
        timeline=[_moment(event) for event in record.events if not isinstance(event, Shard)],
        problems=problems,
        written=text.toml,
        placebos=_dated(record.last(Placebos)),
        selected=selection.selected if selection else [],
        attempts=programme.attempts(record),
        concessions=promotion.concessions if promotion else [],
        obstacle=programme.obstacle(record),
        mistake=text.mistake,
    )


def teller_of(view: View) -> "Teller":
    return kind_named(view.experiment).teller


def _step(record: Record, step: type[Step], frozen: str | None) -> Step | None:
    """The event that the freeze names; for a draft, the latest."""
    if not record.freeze:
        return record.last(step)
    return next((event for event in record.all(step) if event.hash == frozen), None)


def _measures(finished: list[Result], pretest: Pretest | None) -> Measures:
    judged: list[Result | Pretest] = [*finished, pretest] if pretest else [*finished]
    return {name: measure for event in judged for name, measure in measures_of(event).items()}


def _scored(record: Record, entry: Entry | None, measures: Measures) -> list[Scored]:
    if not entry:
        return []
    pinned = record.frozen.pinned
    return [score(prediction, measures, pinned.get(str(number))) for number, prediction in enumerate(entry.prediction)]


def _note(record: Record, event: Note | Withdrawal) -> Json:
    later = record.freeze is not None and event.time > record.freeze.time
    return event.as_json() | {"kind": event.kind, "time": event.time, "later": later}


def _moment(event: Event) -> Moment:
    about = {key: getattr(event, key) for key in _MOMENT if hasattr(event, key)}
    return Moment(event.time, event.kind, event.path, about)


def _dated(event: Event | None) -> Json | None:
    if not event:
        return None
    fields = {key: value for key, value in event.as_json().items() if key not in _BULKY}
    return fields | {"time": event.time, "files": event.files}


def _run(record: Record, entry: Entry | None, start: Start, *, sound: bool) -> Run:
    """Only a `sound` record is read for more than its results hold."""
    end = ending(record, start)
    result = end if isinstance(end, Result) else None
    shards = [shard for shard in record.of_run(Shard, start) if not shard.guardrail]
    flips: list[Flip] = frozen_kind(record).flips(record, entry, start) if result and entry else []
    measurements = record.of_run(Measurement, start)
    guarded = [event for event in measurements if isinstance(event, Shard | Import) and event.guardrail]
    own = [event for event in measurements if not (isinstance(event, Shard | Import) and event.guardrail)]
    stages = record.freeze.entry.get("stage", ()) if record.freeze else ()  # a damaged record may have lost it
    sets = {stage["name"]: stage["set"] for stage in stages}
    unjudged = "invalid" if end else None
    run = Run(
        stage=start.stage,
        batch=start.batch,
        replicate=start.replicate,
        source=start.source,
        evaluation_set=start.evaluation_set,
        set=sets.get(start.stage),
        arms=start.arms,
        started=start.time,
        ended=end.time if end else None,
        verdict=result.verdict if result else unjudged,
        rule=result.rule if result else None,
        labels=(result or start).labels,
        measures={name: Measure(**measure) for name, measure in result.measures.items()} if result else {},
        details=result.details if result else {},
        errors=[failure.message for failure in record.of_run(Failure, start)],
        restarts=len(record.of_run(Restart, start)),
        probes=[probe.as_json() for probe in record.of_run(Probe, start)],
        imports=[event.as_json() for event in record.of_run(Import, start)],
        environment=shards[-1].environment if shards else {},
        files=[path for event in (start, *own) for path in event.files],
        guardrail_files=[path for event in guarded for path in event.files],
        flips=flips,
    )
    if not (result and entry and sound):
        return run
    kind = frozen_kind(record)
    run = replace(run, details=kind.further_details(record, entry, start) | result.details)
    return kind.teller.recounted(record, start, run)
