"""A stage's outcomes to its measures and its verdict."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

from editledger.errors import CheckFailed, some
from editledger.formats.rows import column_name
from editledger.record.files import Json
from editledger.schema.measures import BUILT_IN_BEHAVIOURS, Measure, Measures
from editledger.schema.stages import Behaviour, Stage
from editledger.verdicts import statistics


@dataclass(frozen=True)
class Planned:
    """A task's place in a run, fixed before any is measured."""

    id: str
    content: str = ""
    group: str | None = None
    shard: int = 0
    look: int = 0
    touched: bool = False
    """The entry or an ancestor was tuned on it."""


@dataclass(frozen=True)
class Judgement:
    verdict: str
    rule: str
    """The rule with its thresholds, in words."""
    measures: Measures
    details: Json = field(default_factory=dict)

    def as_json(self) -> Json:
        # asdict would copy every cell, which takes longer than the judging.
        return vars(self) | {"measures": {name: dict(vars(own)) for name, own in self.measures.items()}}


class Outcomes:
    """Rows of task, arm, solved and behaviours, with a task's samples averaged."""

    def __init__(self, rows: Iterable[Json], arms: Sequence[str]) -> None:
        self.arms = arms
        self.references = [arm for arm in arms if arm.startswith("reference")]
        self.controls = [arm for arm in arms if arm.startswith("control")]
        samples: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for row in rows:
            for column, value in (("solved", row["solved"]), *row.get("behaviours", {}).items()):
                samples[row["arm"], column][row["task"]].append(value)
        self._means = {key: {task: math.fsum(v) / len(v) for task, v in own.items()} for key, own in samples.items()}
        self.columns = sorted({column for _, column in samples} - {"solved"})

    def missing(self, tasks: Sequence[Planned]) -> list[str]:
        solved = {arm: self._means.get((arm, "solved"), {}) for arm in self.arms}
        return [f"{task.id} ({arm})" for task in tasks for arm in self.arms if task.id not in solved[arm]]

    def column(self, arm: str, name: str, tasks: Sequence[Planned]) -> list[float]:
        values = self._means.get((arm, name), {})
        return [values[task.id] for task in tasks if task.id in values]

    def solved(self, arms: Sequence[str], tasks: Sequence[Planned]) -> list[tuple[float, ...]]:
        return list(zip(*(self.column(arm, "solved", tasks) for arm in arms), strict=True))

    def lead(self, arm: str, others: Sequence[str], tasks: Sequence[Planned]) -> list[float]:
        """On each task, the arm minus the mean of the others."""
        return [own - fmean(rest) for own, *rest in self.solved([arm, *others], tasks)]


def _groups(tasks: Sequence[Planned]) -> list[str]:
    return [f"task {task.id}" if task.group is None else f"group {task.group}" for task in tasks]


def measure(outcomes: Outcomes, tasks: Sequence[Planned], behaviours: dict[str, Behaviour], z: float) -> Measures:
    if missing := outcomes.missing(tasks):
        raise CheckFailed(f"There is no outcome for {some(missing)}.")
    references, controls = outcomes.references, outcomes.controls

    def gain(arm: str, others: Sequence[str], among: Sequence[Planned] = tasks) -> Measure:
        return statistics.gain(outcomes.lead(arm, others, among), _groups(among), z)

    first = outcomes.lead("edit", references[:1], tasks)
    lost, won = sum(d < 0 for d in first), sum(d > 0 for d in first)
    solved = {arm: math.fsum(outcomes.column(arm, "solved", tasks)) for arm in outcomes.arms}
    untouched = [task for task in tasks if not task.touched]
    found = {
        "tasks": Measure(len(tasks)),
        "gain": gain("edit", references),
        "reference_only": Measure(lost),
        "edit_only": Measure(won),
        "exact_p": Measure(statistics.exact_p(lost, won)),
        "untouched_tasks": Measure(len(untouched)),
    }
    if untouched:
        found["untouched_gain"] = gain("edit", references, untouched)
    if len(references) > 1:
        found["reference_disagreement"] = Measure(sum(a != b for a, b in outcomes.solved(references, tasks)))
    if controls:
        found["over_controls"] = gain("edit", controls)
    if len(controls) > 1:
        found["direction_p"] = Measure(statistics.direction_p(solved["edit"], [solved[arm] for arm in controls]))
    found |= {f"{arm}.solved": Measure(value) for arm, value in solved.items()}
    found |= {f"{arm}.gain": gain(arm, references) for arm in controls}

    default = {
        "gain_column" if column == "gain" else column: Behaviour.model_validate(  # an arm's gain is a measure already
            {"column": column, "aggregate": BUILT_IN_BEHAVIOURS.get(column, "mean")}
        )
        for column in outcomes.columns
    }
    for name, behaviour in (default | behaviours).items():
        wanted = behaviour.column or name
        column = wanted if wanted in outcomes.columns else column_name(wanted)
        for arm in outcomes.arms:
            if values := outcomes.column(arm, column, tasks):
                found[f"{arm}.{name}"] = Measure(_aggregate(values, behaviour))
    return found


def _aggregate(values: list[float], behaviour: Behaviour) -> float:
    if behaviour.aggregate == "count":
        return sum(value > behaviour.over for value in values)
    return {"sum": math.fsum(values), "mean": fmean(values), "median": median(values)}[behaviour.aggregate]


def _noise(outcomes: Outcomes, tasks: Sequence[Planned]) -> float | None:
    """The share of tasks on which identical arms would have to differ to be as noisy as a useless change."""
    seen = [statistics.squares(outcomes.lead(arm, outcomes.references[:1], tasks)) for arm in outcomes.references[1:]]
    if outcomes.controls:
        useless = fmean(statistics.squares(outcomes.lead(arm, outcomes.references, tasks)) for arm in outcomes.controls)
        seen.append(useless / variance_per_disagreement(len(outcomes.references)))
    return max(seen) / len(tasks) if seen else None


def variance_per_disagreement(references: int) -> float:
    return (1 + 1 / references) / 2


def screen_bars(stage: Stage, tasks: int) -> tuple[float, float]:
    unit = math.sqrt(tasks / 120)
    return stage.advance or 3 * unit, stage.harm or -6 * unit


def judge_screen(stage: Stage, tasks: Sequence[Planned], outcomes: Outcomes) -> Judgement:
    measures = measure(outcomes, tasks, stage.behaviours, statistics.Z)
    gain, (advance, harm) = measures["gain"].value, screen_bars(stage, len(tasks))
    verdict = "advances" if gain >= advance else "harmful" if gain <= harm else "no-gain"
    rule = f"On {len(tasks)} tasks, a gain of {advance:+.3g} or more advances, and {harm:+.3g} or less is harmful."
    return Judgement(verdict, rule, measures, {"advance": advance, "harm": harm, "noise": _noise(outcomes, tasks)})


def judge_confirmation(stage: Stage, tasks: Sequence[Planned], outcomes: Outcomes, test: Json) -> Judgement | None:
    """None while the test goes on. `test` holds its alpha and its success and futility bounds."""
    path = []
    for look in sorted({task.look for task in tasks}):
        seen = [task for task in tasks if task.look <= look]
        if outcomes.missing(seen):
            return None
        differences = outcomes.lead("edit", outcomes.references, seen)
        ranges = [max(row) - min(row) for row in outcomes.solved(["edit", *outcomes.references], seen)]
        z = statistics.z_score(differences, ranges, _groups(seen))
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
    measures = measure(outcomes, seen, stage.behaviours, statistics.Z_AFTER_STOPPING)
    if z >= success:
        verdict = "confirmed" if measures["direction_p"].value <= test["alpha"] else "not-specific"
    else:
        verdict = "harmful" if (measures["gain"].high or 0) < 0 else "not-confirmed"
    rule = (
        f"Confirmed if the edit beats the references at one-sided {test['alpha']:.3g} over ten looks "
        f"(z of {success:.2f} or more at the look where it stopped) and stands out from its controls "
        f"(direction_p at most {test['alpha']:.3g}); harmful if the whole interval is below zero."
    )
    return Judgement(verdict, rule, measures, {"looks": path, "noise": _noise(outcomes, seen)})


def judge(stage: Stage, tasks: Sequence[Planned], outcomes: Outcomes, test: Json | None) -> Judgement | None:
    if test:
        return judge_confirmation(stage, tasks, outcomes, test)
    return None if outcomes.missing(tasks) else judge_screen(stage, tasks, outcomes)
