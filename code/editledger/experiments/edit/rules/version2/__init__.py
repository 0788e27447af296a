"""Rules 2: any metric, guardrails, and placebos. Once released, nothing that they return may change."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace

from editledger.experiments.edit.evidence import Evidence, Needed
from editledger.experiments.edit.rules import version1
from editledger.experiments.edit.rules.version2.guardrails import GuardrailResult, judge_guardrail
from editledger.experiments.edit.rules.version2.measures import noise, stage_measures
from editledger.experiments.edit.rules.version2.metric import Metric
from editledger.experiments.edit.rules.version2.race import Lane, is_matched, placebo_p, race
from editledger.experiments.edit.schema import DRIFT, TEXT
from editledger.record.files import Json
from editledger.record.runs import Judgement, Planned
from editledger.record.values import SequentialTest
from editledger.schema.arms import EDIT
from editledger.schema.measures import Measure, Measures
from editledger.schema.stage import Stage
from editledger.statistics import paired

PLACEBOS = 19
"""An edit that is one more of them leads them all one time in twenty."""
ADVANCE_Z, HARM_Z = 1, -2
"""What +3 and -6 tasks of 120 are where identical arms differ on 11."""


def judge(evidence: Evidence) -> Judgement | Needed:
    return _confirmation(evidence, evidence.test) if evidence.test else _screen(evidence)


def _screen(evidence: Evidence) -> Judgement | Needed:
    stage, plan, scores = evidence.stage, evidence.plan, evidence.scores
    if scores.missing(plan):
        return Needed(plan, scores.arms)
    guardrails = _guardrails(evidence)
    if isinstance(guardrails, Needed):
        return guardrails

    metric = Metric(stage, scores, scores.arms, plan)
    measures = stage_measures(stage, scores, metric, paired.Z)
    advance, harm = _screen_bars(evidence, metric)
    gain = measures["gain"].value
    verdict = version1.screen_verdict(*_rounded(gain, advance, harm, metric.step)) if gain else "no-gain"
    rule = f"On {len(plan)} tasks, a gain of {advance:+.3g} or more advances, and {harm:+.3g} or less is harmful."
    if not (metric.step or stage.advance or stage.harm):
        rule += f" These bars lie at z of {ADVANCE_Z:+} and {HARM_Z:+}, given how much the tasks' gains differ."
    details = _about(evidence, metric) | {"advance": advance, "harm": harm}
    return _with_guardrails(Judgement(verdict, rule, measures, details), guardrails)


def _screen_bars(evidence: Evidence, metric: Metric) -> tuple[float, float]:
    stage = evidence.stage
    if metric.step:
        scale = metric.step * math.sqrt(len(metric.tasks) / 120)
        advance, harm = 3 * scale, -6 * scale
    else:
        sums = paired.group_sums(metric.lead(EDIT, evidence.scores.references), metric.groups)
        advance, harm = paired.z_bar(sums, ADVANCE_Z), -paired.z_bar(sums, -HARM_Z)
    return stage.advance or advance, stage.harm or harm


def _rounded(gain: float, advance: float, harm: float, step: float | None) -> tuple[float, float, float]:
    """In steps, so that a gain which lies on a bar does so in every unit."""
    if not step:
        return gain, advance, harm
    return round(gain / step, 9), round(advance / step, 9), round(harm / step, 9)


def _confirmation(evidence: Evidence, test: SequentialTest) -> Judgement | Needed:
    """First the references, then the guardrails, then the placebos. What an edit has failed spares it the rest."""
    stage, plan, scores = evidence.stage, evidence.plan, evidence.scores
    looks = {look: [task for task in plan if task.look <= look] for look in sorted({task.look for task in plan})}
    path = []
    for look, seen in looks.items():
        if scores.missing(seen):
            return Needed(seen, scores.arms)
        path.append(_look(evidence, seen, test["success"][look], test["futility"][look]))
        if not path[-1]["futility"] < path[-1]["z"] < path[-1]["success"]:
            break

    metric = Metric(stage, scores, scores.arms, seen)
    measures = stage_measures(stage, scores, metric, paired.Z_AFTER_STOPPING)
    rule = _confirmation_rule(stage, test["alpha"], path[-1]["success"])
    judgement = Judgement("not-confirmed", rule, measures, _about(evidence, metric) | {"looks": path})
    if path[-1]["z"] < path[-1]["success"]:
        return replace(judgement, verdict="harmful") if (measures["gain"].high or 0) < 0 else judgement

    guardrails = _guardrails(evidence)
    if isinstance(guardrails, Needed):
        return guardrails
    judgement = _with_guardrails(judgement, guardrails)
    in_doubt = [result for result, _ in guardrails if result.outcome != "holds"]
    if any(result.outcome != "not measured" or result.name not in (TEXT, DRIFT) for result in in_doubt):
        return replace(judgement, verdict="side-effects")

    lanes = race(evidence, list(looks.values())[len(path) - 1 :])
    if isinstance(lanes, Needed):
        return lanes
    judgement = _with_race(judgement, evidence, seen, lanes)
    if any(lane.fate != "beaten" for lane in lanes):
        return replace(judgement, verdict="not-specific")
    matched = sum(is_matched(evidence.doses[lane.arm], evidence.doses[EDIT]) for lane in lanes)
    return replace(judgement, verdict="improved" if in_doubt or matched < PLACEBOS else "confirmed")


def _look(evidence: Evidence, seen: Sequence[Planned], success: float, futility: float) -> Json:
    references = evidence.scores.references
    metric = Metric(evidence.stage, evidence.scores, [EDIT, *references], seen)
    gain = math.fsum(metric.lead(EDIT, references))
    return {"tasks": len(seen), "gain": gain, "z": metric.z(EDIT, references), "success": success, "futility": futility}


def _confirmation_rule(stage: Stage, alpha: float, success: float) -> str:
    rule = (
        f"Confirmed if the edit beats the references at one-sided {alpha:.3g} over ten looks (z of {success:.2f} or "
        f"more at the look where it stopped), every guardrail holds, and it leads all of {PLACEBOS} or more placebos "
        "of its own dose; harmful if the whole interval is below zero."
    )
    if (stage.placebos or 0) < PLACEBOS:
        rule += f" This entry asked for {stage.placebos or 0} placebos, so it can be no more than improved."
    return rule


def _about(evidence: Evidence, metric: Metric) -> Json:
    stage = evidence.stage
    return {"metric": stage.metric, "better": stage.better, "by": stage.by, "noise": noise(evidence.scores, metric)}


Judged = list[tuple[GuardrailResult, Measure | None]]


def _guardrails(evidence: Evidence) -> Judged | Needed:
    for own in evidence.guardrails:
        if not own.unmeasured and own.scores.missing(own.plan):
            return Needed(own.plan, own.scores.arms, own.guardrail.name)
    return [judge_guardrail(own) for own in evidence.guardrails]


def _with_guardrails(judgement: Judgement, guardrails: Judged) -> Judgement:
    changes = {f"guardrail.{result.name}": change for result, change in guardrails if change}
    details = {"guardrails": [asdict(result) for result, _ in guardrails]}
    return replace(judgement, measures=judgement.measures | changes, details=judgement.details | details)


def _with_race(judgement: Judgement, evidence: Evidence, seen: Sequence[Planned], lanes: list[Lane]) -> Judgement:
    """A placebo's gain is on the same tasks as the edit's."""
    if not lanes:
        return judgement
    references = evidence.scores.references
    measures: Measures = {"placebo_p": Measure(placebo_p(lanes))}
    for lane in lanes:
        metric = Metric(evidence.stage, evidence.scores, [lane.arm, *references], seen)
        measures[f"{lane.arm}.gain"] = metric.gain(lane.arm, references, paired.Z_AFTER_STOPPING)
    measures |= {f"{arm}.dose": Measure(dose) for arm, dose in evidence.doses.items()}
    details = {"race": [vars(lane) for lane in lanes]}
    return replace(judgement, measures=judgement.measures | measures, details=judgement.details | details)


def measure_names(stage: Stage, behaviours: Sequence[str], guardrails: Sequence[str]) -> list[str]:
    """What a stage can measure, without its name in front, and but for its breakdowns."""
    names = version1.measure_names(stage, behaviours)
    names += [f"change.{name}" for name in ("solved", *behaviours)]
    names += [f"guardrail.{name}" for name in guardrails]
    if stage.placebos:
        names += ["placebo_p", *(f"{arm}.gain" for arm in stage.placebo_arms)]
        names += [f"{arm}.dose" for arm in (*stage.arms, *stage.placebo_arms) if not arm.is_reference]
    return names
