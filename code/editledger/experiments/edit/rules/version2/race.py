"""The edit against its placebos, by rank, so that nothing is assumed of how their effects are spread."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from editledger.experiments.edit.evidence import Evidence, Needed
from editledger.experiments.edit.rules.version2.metric import Metric
from editledger.record.runs import Planned
from editledger.schema.arms import EDIT, Arm

DECISIVE = 2
"""Standard errors."""
DOSE_FACTOR = 1.5


@dataclass(frozen=True)
class Lane:
    """Where one placebo stood when it left the race, or when the race ended."""

    arm: Arm
    tasks: int
    lead: float
    """The edit's, over this placebo."""
    z: float
    fate: Literal["beaten", "not beaten", "undecided"]


def race(evidence: Evidence, looks: Sequence[Sequence[Planned]]) -> list[Lane] | Needed:
    """`looks` are the tasks so far, at the look where the edit beat the references and at each later one."""
    racing = evidence.stage.placebo_arms
    lanes: dict[Arm, Lane] = {}
    for seen in looks:
        if not racing:
            break
        if evidence.scores.missing(seen, [EDIT, *racing]):
            return Needed(seen, [EDIT, *racing])
        for arm in racing:
            metric = Metric(evidence.stage, evidence.scores, [EDIT, arm], seen)
            lead = math.fsum(metric.lead(EDIT, [arm]))
            lanes[arm] = _lane(arm, len(seen), lead, metric.z(EDIT, [arm]), last=seen is looks[-1])
        if any(lane.fate == "not beaten" for lane in lanes.values()):
            break
        racing = [arm for arm in racing if lanes[arm].fate == "undecided"]
    return list(lanes.values())


def _lane(arm: Arm, tasks: int, lead: float, z: float, *, last: bool) -> Lane:
    if z >= DECISIVE or (last and lead > 0):
        return Lane(arm, tasks, lead, z, "beaten")
    return Lane(arm, tasks, lead, z, "not beaten" if last or z <= -DECISIVE else "undecided")


def placebo_p(lanes: Sequence[Lane]) -> float:
    """The edit's rank among itself and its placebos, as a share."""
    return (1 + sum(lane.lead <= 0 for lane in lanes)) / (1 + len(lanes))


def is_matched(dose: float, edit_dose: float) -> bool:
    """A much weaker placebo is too easy to beat, and so is a much stronger one, which only does harm."""
    return edit_dose / DOSE_FACTOR <= dose <= edit_dose * DOSE_FACTOR
