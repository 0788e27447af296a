"""What only the ledger as a whole can say. An entry that fails verification earns no credit in it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from editledger.errors import LedgerError
from editledger.formats.tasks import Task, read_tasks
from editledger.record.events import Record
from editledger.schema.measures import Measure
from editledger.verdicts.exposure import Exposure, Tasks, tuned_on
from editledger.verdicts.stage import Planned
from editledger.verdicts.standing import promotions
from editledger.verdicts.view import View


@dataclass(frozen=True)
class Gain:
    entry: str
    batch: str
    verdict: str
    labels: list[str]
    gain: Measure


@dataclass(frozen=True)
class EvaluationSet:
    digest: str
    stage: str
    model: str
    tasks: int
    gains: list[Gain]
    """Largest first."""


@dataclass(frozen=True)
class Champion:
    model: str
    generation: int
    entry: str


@dataclass(frozen=True)
class Calibration:
    author: str
    held: int
    missed: int
    waiting: int


@dataclass(frozen=True)
class Pool:
    path: str
    tasks: int
    fresh: int
    """Neither measured nor tuned on by any entry."""


@dataclass(frozen=True)
class Overview:
    sets: list[EvaluationSet]
    champions: list[Champion]
    parents: dict[str, list[str]]
    calibration: list[Calibration]
    pretests: dict[str, dict[str, int]]
    """For each pre-test label, how often each verdict followed."""
    pools: list[Pool]


def overview(ledger: Mapping[str, Record], views: Sequence[View]) -> Overview:
    sound = {view.name: view for view in views if not view.problems and view.freeze}
    records = {name: ledger[name] for name in sound}
    followed: dict[str, dict[str, int]] = {}
    for view in sound.values():
        if view.pretest and view.verdict not in (None, "invalid"):
            verdicts = followed.setdefault(view.pretest["verdict"], {})
            verdicts[str(view.verdict)] = verdicts.get(str(view.verdict), 0) + 1
    return Overview(
        sets=_sets(list(sound.values())),
        champions=[
            Champion(sound[event.entry].model, generation, event.entry)
            for (_, generation), events in sorted(promotions(records.values()).items())
            for event in events
        ],
        parents={
            name: view.freeze["parents"] for name, view in sound.items() if view.freeze and view.freeze["parents"]
        },
        calibration=_calibration(list(sound.values())),
        pretests=followed,
        pools=_pools(records, ledger),
    )


def _sets(views: Sequence[View]) -> list[EvaluationSet]:
    found: dict[tuple[str, str, str, int], list[Gain]] = {}
    for view in views:
        for run in view.runs:
            if "gain" in run.measures and not run.replicate:
                # A gain is a count, so a test that stopped sooner is on another scale.
                key = (run.evaluation_set, run.stage, view.model, int(run.measures["tasks"].value))
                gain = Gain(view.name, run.batch, run.verdict or "", run.labels, run.measures["gain"])
                found.setdefault(key, []).append(gain)
    sets = [EvaluationSet(*key, sorted(gains, key=lambda own: -own.gain.value)) for key, gains in found.items()]
    return sorted(sets, key=lambda own: -len(own.gains))


def _calibration(views: Sequence[View]) -> list[Calibration]:
    outcomes: dict[str, Counter[str]] = {}
    for view in views:
        outcomes.setdefault(view.author, Counter()).update(p.outcome for p in view.predictions if p.forecast)
    return [
        Calibration(author, own["held"], own["missed"], own["not measured"])
        for author, own in sorted(outcomes.items())
        if own
    ]


def _pools(records: Mapping[str, Record], ledger: Mapping[str, Record]) -> list[Pool]:
    latest: dict[str, tuple[Record, str]] = {}
    for record in sorted(records.values(), key=lambda record: record.all("freeze")[0].time):
        frozen = record.all("freeze")[0].data
        for stage in frozen["entry"]["stage"]:
            if stage["name"] == "confirm":
                latest[stage["tasks"]] = (record, frozen["materials"][stage["tasks"]])
    if not latest:
        return []
    spenders = dict(records)
    for name in ledger.keys() - records.keys():  # drafts and damaged entries spend tasks too, where they can be read
        with suppress(LedgerError, LookupError, TypeError, ValueError):
            Exposure(alone := {name: ledger[name]})
            tuned_on(alone, alone)
            spenders |= alone
    seen, tuned = Exposure(spenders), tuned_on(spenders, spenders)
    return [
        _pool(path, _tasks(record, path, snapshot), seen, tuned) for path, (record, snapshot) in sorted(latest.items())
    ]


def _tasks(record: Record, live: str, snapshot: str) -> list[Task]:
    """A pool may have grown since the freeze, or its file may be gone."""
    for path in (live, snapshot):
        with suppress(LedgerError):
            return read_tasks(record.workspace.material(path))
    return []


def _pool(path: str, tasks: Sequence[Task], seen: Exposure, tuned: Tasks) -> Pool:
    distinct = {task.content: Planned(task.id, task.content) for task in tasks}.values()
    return Pool(path, len(distinct), sum(task not in tuned and not seen.first_seen(task) for task in distinct))
