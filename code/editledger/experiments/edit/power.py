"""What a stage's rule can and cannot detect at a given noise."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean

from editledger.errors import BadInput
from editledger.experiments.edit.rules.version1 import screen_bars
from editledger.experiments.edit.rules.version2 import ADVANCE_Z
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.registry import frozen_entry
from editledger.record.log import Ledger, Record
from editledger.record.runs import results
from editledger.schema.stage import Guardrail, Stage
from editledger.statistics.power import detectable_gain, tasks_needed, tasks_to_show, variance_per_disagreement
from editledger.statistics.sequential import POWER, design

ASSUMED_NOISE = 11 / 120
"""Seen between identical arms of a sampled coding agent."""


@dataclass(frozen=True)
class Power:
    """What one stage can detect."""

    stage: str
    tasks: int
    disagreement: float
    """The share of tasks on which two arms differ by chance."""
    source: str
    passes_useless: float
    detects_gain: float
    """In tasks, found 19 times in 20. For a confirmation this is against the references alone."""
    tasks_needed: int | None = None
    """To find the gain that was asked about as often."""
    unit: str = "tasks"
    """Of `detects_gain`. For a metric that is not won or lost, it is the standard deviation of one task's gain."""
    placebos: int = 0
    passes_placebo: float | None = None
    """How often, at most, an edit that is just one more placebo leads them all."""


def stage_power(stage: Stage, tasks: int, disagreement: float, source: str, gain: float | None = None) -> Power:
    """`gain` is a share of the tasks."""
    if stage.metric not in (None, "solved"):
        return _with_placebos(stage, _continuous_power(stage, tasks, gain))
    variance = disagreement * variance_per_disagreement(stage.references)

    def detectable(count: int) -> float:
        if stage.name == "screen":
            return detectable_gain(count, variance, NormalDist().inv_cdf(POWER), _bar(stage, count))
        return detectable_gain(count, variance, design(stage.alpha).drift)

    useless = stage.alpha
    if stage.name == "screen":
        useless = NormalDist().cdf(-_bar(stage, tasks) / math.sqrt(tasks * variance)) if variance else 0.0
    needed = tasks_needed(gain, detectable) if gain else None
    return _with_placebos(stage, Power(stage.name, tasks, disagreement, source, useless, detectable(tasks), needed))


def _continuous_power(stage: Stage, tasks: int, gain: float | None) -> Power:
    """For normal gains. `gain` is a task's mean gain, in standard deviations."""
    normal = NormalDist()

    def made_up(count: int) -> float:
        return normal.inv_cdf(1 - 0.25 / count)  # about the largest of so many

    def detectable(count: int) -> float:
        z = ADVANCE_Z + normal.inv_cdf(POWER) if stage.name == "screen" else design(stage.alpha).drift
        return made_up(count) + z * math.sqrt(count + made_up(count) ** 2)

    useless = stage.alpha
    if stage.name == "screen":
        useless = normal.cdf(-(made_up(tasks) + ADVANCE_Z * math.sqrt(tasks + made_up(tasks) ** 2)) / math.sqrt(tasks))
    needed = tasks_needed(gain, detectable) if gain else None
    return Power(stage.name, tasks, 1, "any noise", useless, detectable(tasks), needed, "standard deviations")


def _with_placebos(stage: Stage, power: Power) -> Power:
    if not stage.placebos:
        return power
    return replace(power, placebos=stage.placebos, passes_placebo=1 / (stage.placebos + 1))


def guardrail_remark(guardrail: Guardrail, tasks: int) -> list[str]:
    needed = tasks_to_show(guardrail.margin) if guardrail.metric == "solved" else 0
    if tasks >= needed:
        return []
    return [
        f"The guardrail {guardrail.name!r} has {tasks} tasks. To show a margin of {guardrail.margin:g} even where none "
        f"is lost takes {needed}, so the edit must gain there, or a confirmation will end in `side-effects`."
    ]


def _bar(screen: Stage, tasks: int) -> float:
    """Gains come in steps, so passing starts half a step below the first that counts."""
    step = 1 / screen.references
    advance, _ = screen_bars(screen, tasks)
    return (math.ceil(advance / step) - 0.5) * step


def frozen_stages(record: Record) -> list[tuple[Stage, int]]:
    """A frozen edit's stages, each with its number of tasks."""
    entry = frozen_entry(record) if record.freeze else None
    if not isinstance(entry, EditEntry):
        raise BadInput(f"{record.name} is not a frozen edit. Leave the name out to see the default rules.")
    return [(stage, power["tasks"]) for stage, power in zip(entry.stage, record.frozen.power, strict=True)]


def recorded_noise(ledger: Ledger, base: str | None = None) -> tuple[float, str]:
    """The mean noise of the finished stages on a base, and where the figure comes from."""
    on_base = [record for record in ledger.values() if record.freeze and base in (None, record.freeze.base["sha256"])]
    noises = [result.details.get("noise") for record in on_base for result in results(record).values()]
    seen = [noise for noise in noises if noise]
    if not seen:
        return ASSUMED_NOISE, "assumed"
    return fmean(seen), f"recorded in {len(seen)} {'stage' if len(seen) == 1 else 'stages'}"
