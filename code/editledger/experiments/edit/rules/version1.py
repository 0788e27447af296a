"""Rules 1, by which released entries were judged. Nothing that they return may ever change."""

import math
from collections.abc import Sequence
from statistics import fmean, median

from editledger.errors import CheckFailed, some
from editledger.experiments.edit.evidence import Evidence, Needed, Scores
from editledger.formats.rows import column_name
from editledger.record.runs import Judgement, Planned
from editledger.record.values import SequentialTest
from editledger.schema.arms import EDIT, with_role
from editledger.schema.measures import Measure, Measures
from editledger.schema.stage import Behaviour, Stage
from editledger.statistics import paired
from editledger.statistics.power import variance_per_disagreement

_SUMMED = ("closed", "correct", "cap_hit", "errors")


def judge(evidence: Evidence) -> Judgement | Needed:
    stage, plan, scores = evidence.stage, evidence.plan, evidence.scores
    if evidence.test:
        return judge_confirmation(stage, plan, scores, evidence.test)
    if scores.missing(plan):
        return Needed(plan, scores.arms)
    return judge_screen(stage, plan, scores)


def groups_of(tasks: Sequence[Planned]) -> list[str]:
    return [f"task {task.id}" if task.group is None else f"group {task.group}" for task in tasks]


def measure(scores: Scores, tasks: Sequence[Planned], behaviours: dict[str, Behaviour], z: float) -> Measures:
    if missing := scores.missing(tasks):
        raise CheckFailed(f"There is no outcome for {some(missing)}.")
    references, controls = scores.references, scores.controls

    def gain(arm: str, others: Sequence[str], among: Sequence[Planned] = tasks) -> Measure:
        return paired.gain(scores.lead(arm, others, among), groups_of(among), z)

    first = scores.lead("edit", references[:1], tasks)
    lost, won = sum(d < 0 for d in first), sum(d > 0 for d in first)
    solved = {arm: math.fsum(scores.column(arm, "solved", tasks)) for arm in scores.arms}
    untouched = [task for task in tasks if not task.touched]
    found = {
        "tasks": Measure(len(tasks)),
        "gain": gain("edit", references),
        "reference_only": Measure(lost),
        "edit_only": Measure(won),
        "exact_p": Measure(paired.exact_p(lost, won)),
        "untouched_tasks": Measure(len(untouched)),
    }
    if untouched:
        found["untouched_gain"] = gain("edit", references, untouched)
    if len(references) > 1:
        found["reference_disagreement"] = Measure(sum(a != b for a, b in scores.solved(references, tasks)))
    if controls:
        found["over_controls"] = gain("edit", controls)
    if len(controls) > 1:
        found["direction_p"] = Measure(paired.direction_p(solved[EDIT], [solved[arm] for arm in controls]))
    found |= {f"{arm}.solved": Measure(value) for arm, value in solved.items()}
    found |= {f"{arm}.gain": gain(arm, references) for arm in controls}

    return found | behaviour_measures(scores, tasks, behaviours)


def behaviour_measures(scores: Scores, tasks: Sequence[Planned], declared: dict[str, Behaviour]) -> Measures:
    found = {}
    for name, behaviour in behaviours_in(scores, declared).items():
        for arm in scores.arms:
            values = scores.column(arm, behaviour.column or name, tasks)
            if values:
                found[f"{arm}.{name}"] = Measure(_aggregate(values, behaviour))
    return found


def behaviours_in(scores: Scores, declared: dict[str, Behaviour]) -> dict[str, Behaviour]:
    """Every column and every declared behaviour, each with its column as the outcomes spell it."""
    default = {
        _measure_name(column): Behaviour(column=column, aggregate="sum" if column in _SUMMED else "mean", over=0)
        for column in scores.columns
    }
    found = {}
    for name, behaviour in (default | declared).items():
        wanted = behaviour.column or name
        column = wanted if wanted in scores.columns else column_name(wanted)
        found[name] = behaviour.model_copy(update={"column": column})
    return found


def _measure_name(column: str) -> str:
    return "gain_column" if column == "gain" else column  # an arm's gain is a measure already


def _aggregate(values: list[float], behaviour: Behaviour) -> float:
    if behaviour.aggregate == "count":
        return sum(value > behaviour.over for value in values)
    return {"sum": math.fsum(values), "mean": fmean(values), "median": median(values)}[behaviour.aggregate]


def _noise(scores: Scores, tasks: Sequence[Planned]) -> float | None:
    """The share of tasks on which identical arms would have to differ to be as noisy as a useless change."""
    seen = [paired.squares(scores.lead(arm, scores.references[:1], tasks)) for arm in scores.references[1:]]
    if scores.controls:
        useless = fmean(paired.squares(scores.lead(arm, scores.references, tasks)) for arm in scores.controls)
        seen.append(useless / variance_per_disagreement(len(scores.references)))
    return max(seen) / len(tasks) if seen else None


def screen_bars(stage: Stage, tasks: int) -> tuple[float, float]:
    unit = math.sqrt(tasks / 120)
    return stage.advance or 3 * unit, stage.harm or -6 * unit


def screen_verdict(value: float, advance: float, harm: float) -> str:
    if value >= advance:
        return "advances"
    return "harmful" if value <= harm else "no-gain"


def judge_screen(stage: Stage, tasks: Sequence[Planned], scores: Scores) -> Judgement:
    measures = measure(scores, tasks, stage.behaviours, paired.Z)
    gain, (advance, harm) = measures["gain"].value, screen_bars(stage, len(tasks))
    verdict = screen_verdict(gain, advance, harm)
    rule = f"On {len(tasks)} tasks, a gain of {advance:+.3g} or more advances, and {harm:+.3g} or less is harmful."
    return Judgement(verdict, rule, measures, {"advance": advance, "harm": harm, "noise": _noise(scores, tasks)})


def judge_confirmation(
    stage: Stage, tasks: Sequence[Planned], scores: Scores, test: SequentialTest
) -> Judgement | Needed:
    path = []
    for look in sorted({task.look for task in tasks}):
        seen = [task for task in tasks if task.look <= look]
        if scores.missing(seen):
            return Needed(seen, scores.arms)
        differences = scores.lead("edit", scores.references, seen)
        ranges = [max(row) - min(row) for row in scores.solved(["edit", *scores.references], seen)]
        z = paired.z_score(differences, ranges, groups_of(seen))
        success, futility = test["success"][look], test["futility"][look]
        path.append(
            {
                "tasks": len(seen),
                "gain": math.fsum(differences),
                "z": z,
                "success": success,
                "futility": futility,
            }
        )
        if not futility < z < success:
            break
    measures = measure(scores, seen, stage.behaviours, paired.Z_AFTER_STOPPING)
    if z >= success:
        verdict = "confirmed" if measures["direction_p"].value <= test["alpha"] else "not-specific"
    else:
        verdict = "harmful" if (measures["gain"].high or 0) < 0 else "not-confirmed"
    rule = (
        f"Confirmed if the edit beats the references at one-sided {test['alpha']:.3g} over ten looks "
        f"(z of {success:.2f} or more at the look where it stopped) and stands out from its controls "
        f"(direction_p at most {test['alpha']:.3g}); harmful if the whole interval is below zero."
    )
    return Judgement(verdict, rule, measures, {"looks": path, "noise": _noise(scores, seen)})


def measure_names(stage: Stage, behaviours: Sequence[str], guardrails: Sequence[str] = ()) -> list[str]:
    """What a stage can measure, without its name in front."""
    controls = with_role("control", stage.arms)
    names = ["tasks", "gain", "reference_only", "edit_only", "exact_p", "untouched_tasks", "untouched_gain"]
    if stage.references > 1:
        names.append("reference_disagreement")
    if controls:
        names.append("over_controls")
    if len(controls) > 1:
        names.append("direction_p")
    names += [f"{arm}.{name}" for name in ("solved", *behaviours) for arm in stage.arms]
    return names + [f"{arm}.gain" for arm in controls]
