"""Frozen predictions against what was measured."""

import re
from dataclasses import dataclass, replace
from itertools import count, takewhile
from math import inf
from statistics import fmean

from editledger.schema.entry import Prediction
from editledger.schema.measures import Measures


@dataclass(frozen=True)
class Scored:
    measure: str
    low: float | None
    high: float | None
    versus: str | None
    change: str
    falsifier: str | None
    reason: str | None
    value: float | None
    """What is held against the range: the measure, or its change from `versus`."""
    outcome: str
    """held, missed or not measured."""
    crosses_batches: bool
    forecast: bool
    """False for a pre-test's measure, which was known at the freeze."""


def of_references(measure: str) -> list[str]:
    """screen.edit.tokens gives screen.reference.tokens and screen.reference2.tokens."""
    stage, _, rest = measure.partition(".")
    return [f"{stage}.{arm}.{rest.partition('.')[2]}" for arm in ("reference", "reference2")]


def for_one_arm(measure: str, number: int = 1) -> str:
    """screen.controls.gain stands for screen.control1.gain and all the others, and so does `placebos`."""
    return re.sub(r"^(\w+\.(control|placebo))s\.", rf"\g<1>{number}.", measure)


def score(prediction: Prediction, measures: Measures, pinned: float | None = None) -> Scored:
    """`pinned` is the other entry's value, as the freeze recorded it."""
    if for_one_arm(prediction.measure) == prediction.measure:
        return _score(prediction, measures, pinned)
    names = takewhile(measures.__contains__, (for_one_arm(prediction.measure, number) for number in count(1)))
    each = [_score(prediction.model_copy(update={"measure": name}), measures, pinned) for name in names]
    worst = min(each, key=_room, default=_score(prediction, measures, pinned))
    return replace(worst, measure=prediction.measure)


def _room(scored: Scored) -> float:
    """How far inside its range the value lies."""
    if scored.value is None:
        return -inf
    above = inf if scored.low is None else scored.value - scored.low
    below = inf if scored.high is None else scored.high - scored.value
    return min(above, below)


def _score(prediction: Prediction, measures: Measures, pinned: float | None) -> Scored:
    value = measures[prediction.measure].value if prediction.measure in measures else None
    baseline = pinned
    if prediction.versus == "references":
        values = [measures[name].value for name in of_references(prediction.measure) if name in measures]
        baseline = fmean(values) if values else None
    if prediction.versus and value is not None:
        if baseline is None or (prediction.change == "fraction" and not baseline):
            value = None
        else:
            value = (value - baseline) / (abs(baseline) if prediction.change == "fraction" else 1)
    outcome = "not measured"
    if value is not None:
        near = round(value, 12)  # 0.3 - 0.1 lies in a range that starts at 0.2
        inside = (prediction.low is None or prediction.low <= near) and (
            prediction.high is None or near <= prediction.high
        )
        outcome = "held" if inside else "missed"
    return Scored(
        **prediction.model_dump(),
        value=value,
        outcome=outcome,
        crosses_batches=prediction.versus not in (None, "references"),
        forecast=not prediction.measure.startswith("pretest."),
    )
