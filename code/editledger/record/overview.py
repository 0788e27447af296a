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
    final: str
    """The entry's verdict in the end, which a later stage may have decided."""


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
    metric: str = "solved"
    gain: float | None = None
    """For a task of its confirmation, over the generation before. None if it fails verification."""
    total: float | None = None
    """The sum of the line's gains up to it, while they share a metric."""
    drift: float | None = None
    """The change of perplexity on ordinary text, against the unedited base, where that was measured."""
    doubt: str | None = None
    """Fails verification, or undermined."""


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
    followed: dict[str, dict[str, int]] = {}
    for view in sound.values():
        if view.pretest and view.verdict not in (None, "invalid"):
            verdicts = followed.setdefault(view.pretest["verdict"], {})
            verdicts[str(view.verdict)] = verdicts.get(str(view.verdict), 0) + 1
    return Overview(
        sets=_sets(list(sound.values())),
        champions=_champions(ledger, {view.name: view for view in views}),
        parents={
            name: view.freeze["parents"] for name, view in sound.items() if view.freeze and view.freeze["parents"]
        },
        calibration=_calibration(list(sound.values())),
        pretests=followed,
        pools=pools,
        queue=[line for line in queue if line.entry in sound],
    )


def _champions(ledger: Ledger, views: dict[str, View]) -> list[Champion]:
    found: dict[str, Champion] = {}
    for (_, generation), events in sorted(promotions(ledger).items()):
        for name in (event.header.entry for event in events):
            view = views.get(name)
            run = view.decisive("confirm") if view and not view.problems else None
            if not (view and view.freeze and run):
                found[name] = Champion(view.model if view else "", generation, name, doubt="fails verification")
                continue
            metric, gain = run.details.get("metric", "solved"), run.measures["gain"].value / run.measures["tasks"].value
            total = gain if generation == 1 else None
            for before in filter(None, map(found.get, view.freeze["champions"][-1:])):
                if before.total is not None and before.metric == metric:
                    total = before.total + gain
            drift = run.measures.get("guardrail.text" if generation == 1 else "guardrail.drift")
            doubt = "undermined" if view.doubts else None
            found[name] = Champion(
                view.model, generation, name, metric, gain, total, drift.value if drift else None, doubt
            )
    return list(found.values())


def _sets(views: Sequence[View]) -> list[EvaluationSet]:
    found: dict[tuple[str, str, str, int, str], list[Gain]] = {}
    for view in views:
        for run in view.runs:
            if "gain" in run.measures and not run.replicate:
                # A gain is a count, so a test that stopped sooner is on another scale.
                tasks = int(run.measures["tasks"].value)
                key = (run.set or run.evaluation_set, run.stage, view.model, tasks, run.details.get("metric", "solved"))
                gain = Gain(
                    view.name, run.batch, run.verdict or "", run.labels, run.measures["gain"], view.verdict or ""
                )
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
