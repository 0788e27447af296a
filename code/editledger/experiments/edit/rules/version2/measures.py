"""The measures of a stage's own tasks."""

import math
from collections.abc import Sequence
from statistics import fmean

from editledger.experiments.edit.evidence import Scores
from editledger.experiments.edit.rules import version1
from editledger.experiments.edit.rules.version2.metric import Metric
from editledger.record.runs import Planned
from editledger.schema.arms import EDIT, REFERENCE
from editledger.schema.measures import Measure, Measures
from editledger.schema.stage import Stage
from editledger.statistics import paired
from editledger.statistics.power import variance_per_disagreement


def stage_measures(stage: Stage, scores: Scores, metric: Metric, z: float) -> Measures:
    found = _against_references(scores, metric, z) | _against_controls(scores, metric, z)
    for arm in scores.arms:
        solved = scores.column(arm, "solved", metric.tasks)
        if solved:
            found[f"{arm}.solved"] = Measure(math.fsum(solved))
    found |= version1.behaviour_measures(scores, metric.tasks, stage.behaviours)
    return found | _changes(stage, scores, metric.tasks, z) | _breakdowns(stage, scores, metric, z)


def _against_references(scores: Scores, metric: Metric, z: float) -> Measures:
    first = metric.lead(EDIT, [REFERENCE])
    lost = sum(difference < 0 for difference in first)
    won = sum(difference > 0 for difference in first)
    untouched = [number for number, task in enumerate(metric.tasks) if not task.touched]
    found = {
        "tasks": Measure(len(metric.tasks)),
        "gain": metric.gain(EDIT, scores.references, z),
        "reference_only": Measure(lost),
        "edit_only": Measure(won),
        "exact_p": Measure(paired.exact_p(lost, won)),
        "untouched_tasks": Measure(len(untouched)),
    }
    if untouched:
        found["untouched_gain"] = metric.gain(EDIT, scores.references, z, untouched)
    for second in scores.references[1:]:
        found["reference_disagreement"] = Measure(sum(map(bool, metric.lead(second, [REFERENCE]))))
    return found


def _against_controls(scores: Scores, metric: Metric, z: float) -> Measures:
    found = {f"{arm}.gain": metric.gain(arm, scores.references, z) for arm in scores.controls}
    if scores.controls:
        found["over_controls"] = metric.gain(EDIT, scores.controls, z)
    if len(scores.controls) > 1:
        size = metric.size(metric.lead(EDIT, scores.controls)) or 1
        edit, *controls = (math.fsum(metric.values[arm]) / size for arm in (EDIT, *scores.controls))
        found["direction_p"] = Measure(paired.direction_p(edit, controls))
    return found


def _changes(stage: Stage, scores: Scores, tasks: Sequence[Planned], z: float) -> Measures:
    """Each behaviour's mean change a task, over the tasks on which the edit and the references all have it."""
    arms = [EDIT, *scores.references]
    behaviours = version1.behaviours_in(scores, stage.behaviours)
    columns = {"solved": "solved"} | {name: behaviour.column or name for name, behaviour in behaviours.items()}
    found = {}
    for name, column in columns.items():
        rows = zip(*(scores.values(arm, column, tasks) for arm in arms), strict=True)
        complete = [task for task, row in zip(tasks, rows, strict=True) if None not in row]
        if complete:
            settings = stage.model_copy(update={"metric": name, "better": "higher", "behaviours": behaviours})
            total = Metric(settings, scores, arms, complete).gain(EDIT, scores.references, z)
            found[f"change.{name}"] = per_task(total, len(complete))
    return found


def per_task(total: Measure, tasks: int) -> Measure:
    return Measure(total.value / tasks, (total.low or 0) / tasks, (total.high or 0) / tasks)


def _breakdowns(stage: Stage, scores: Scores, metric: Metric, z: float) -> Measures:
    found = {}
    for column in stage.by or ():
        members: dict[str, list[int]] = {}
        for number, task in enumerate(metric.tasks):
            if column in task.columns:
                members.setdefault(task.columns[column], []).append(number)
        for value, among in sorted(members.items()):
            found[f"by.{column}.{value}.tasks"] = Measure(len(among))
            found[f"by.{column}.{value}.gain"] = metric.gain(EDIT, scores.references, z, among)
    return found


def noise(scores: Scores, metric: Metric) -> float | None:
    """The share of tasks on which identical arms would have to differ to be as noisy as a useless change."""
    if not metric.step:
        return None
    seen = [paired.squares(metric.lead(arm, [REFERENCE])) for arm in scores.references[1:]]
    if scores.controls:
        useless = fmean(paired.squares(metric.lead(arm, scores.references)) for arm in scores.controls)
        seen.append(useless / variance_per_disagreement(len(scores.references)))
    return max(seen) / len(metric.tasks) / metric.step**2 if seen else None
