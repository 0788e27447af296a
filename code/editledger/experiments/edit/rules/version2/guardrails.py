"""A guardrail holds if a one-sided test at 5% shows the edit to be within its margin.

All must hold, so their number needs no correction.
"""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from editledger.experiments.edit.evidence import GuardrailEvidence
from editledger.experiments.edit.rules.version2.measures import per_task
from editledger.experiments.edit.rules.version2.metric import Metric
from editledger.schema.arms import EDIT, REFERENCE
from editledger.schema.measures import Measure
from editledger.statistics import paired


@dataclass(frozen=True)
class GuardrailResult:
    """A change is the mean for a task in the metric's own direction. For a text it is a share of perplexity."""

    name: str
    outcome: Literal["holds", "fails", "not shown", "not measured"]
    metric: str
    better: str
    margin: float
    tasks: int
    worst: float | None = None
    """The worst change that the test cannot rule out."""
    reason: str | None = None


def judge_guardrail(evidence: GuardrailEvidence) -> tuple[GuardrailResult, Measure | None]:
    guardrail, scores, plan = evidence.guardrail, evidence.scores, evidence.plan
    terms = "perplexity" if guardrail.text else guardrail.metric or "", guardrail.better or "", guardrail.margin
    if evidence.unmeasured:
        return GuardrailResult(guardrail.name, "not measured", *terms, len(plan), reason=evidence.unmeasured), None

    metric = Metric(guardrail, scores, scores.arms, plan)
    gains = metric.lead(EDIT, scores.references)
    if guardrail.text:  # perplexity is of tokens, so a longer passage counts for more
        lengths = [length or 1 for length in scores.values(REFERENCE, "tokens", plan)]
        typical = fmean(lengths)
        gains = [gain * length / typical for gain, length in zip(gains, lengths, strict=True)]
    size = max(map(abs, gains)) if guardrail.text else metric.size(gains)
    mean = per_task(paired.scaled_gain(gains, metric.groups, paired.Z, size), len(plan))

    def as_change(gain: float) -> float:
        return math.expm1(min(-gain, 700)) if guardrail.text else metric.sign * gain + 0.0

    worst = as_change(paired.least_mean(gains, metric.groups, size))
    change = as_change(mean.value)
    low, high = sorted([as_change(mean.low or 0), as_change(mean.high or 0)])
    outcome: Literal["holds", "fails", "not shown"] = "holds"
    if metric.sign * worst <= -guardrail.margin:
        outcome = "fails" if metric.sign * change < -guardrail.margin else "not shown"
    return GuardrailResult(guardrail.name, outcome, *terms, len(plan), worst), Measure(change, low, high)
