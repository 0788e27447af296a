"""What only the ledger as a whole can say. An entry that fails verification earns no credit in it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from editledger.record.champions import promotions
from editledger.record.log import Ledger
from editledger.record.view import View
from editledger.schema.measures import Measure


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
    """Or the policy's name for it."""
    stage: str
    model: str
    tasks: int
    metric: str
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
    """Or the name of the policy's set."""
    tasks: int
    fresh: int
    """Neither measured nor tuned on by any entry."""


@dataclass(frozen=True)
class Queued:
    entry: str
    stage: str | None
    """None where it waits to be promoted."""
    obstacle: str | None


@dataclass(frozen=True)
class Overview:
    sets: list[EvaluationSet]
    champions: list[Champion]
    parents: dict[str, list[str]]
    calibration: list[Calibration]
    pretests: dict[str, dict[str, int]]
    """For each pre-test label, how often each verdict followed."""
    pools: list[Pool]
    queue: list[Queued]


def overview(ledger: Ledger, views: Sequence[View], pools: list[Pool], queue: Sequence[Queued] = ()) -> Overview:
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
            Champion(sound[event.header.entry].model, generation, event.header.entry)
            for (_, generation), events in sorted(promotions(records).items())
            for event in events
        ],
        parents={
            name: view.freeze["parents"] for name, view in sound.items() if view.freeze and view.freeze["parents"]
        },
        calibration=_calibration(list(sound.values())),
        pretests=followed,
        pools=pools,
        queue=[line for line in queue if line.entry in sound],
    )


def _sets(views: Sequence[View]) -> list[EvaluationSet]:
    found: dict[tuple[str, str, str, int, str], list[Gain]] = {}
    for view in views:
        for run in view.runs:
            if "gain" in run.measures and not run.replicate:
                # A gain is a count, so a test that stopped sooner is on another scale.
                tasks = int(run.measures["tasks"].value)
                key = (run.set or run.evaluation_set, run.stage, view.model, tasks, run.details.get("metric", "solved"))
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
