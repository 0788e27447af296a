"""How often the rules are fooled, what they find, and what that costs. Seeded; the product's own judge decides.

python tools/simulate.py [--runs 2000]
"""

import argparse
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from editledger.experiments.edit.evidence import Evidence, GuardrailEvidence, Scores, built_in
from editledger.experiments.edit.order import plan_confirmation
from editledger.experiments.edit.rules import version1, version2
from editledger.experiments.edit.rules.version2.guardrails import judge_guardrail
from editledger.record.runs import Judgement, Planned
from editledger.schema.arms import EDIT, Arm, arms_of
from editledger.schema.stage import Guardrail, Stage
from editledger.statistics.sequential import LOOKS, design

TASKS = 960
STAGE = Stage(name="confirm", tasks="-", metric="solved", controls=3, placebos=19)
UNDER_RULES_1 = Stage(name="confirm", tasks="-", controls=7)
ARMS = [*UNDER_RULES_1.arms, *STAGE.placebo_arms]
TEST = {"alpha": STAGE.alpha, "success": design(STAGE.alpha).success, "futility": design(STAGE.alpha).futility}
RESCALED = 10
"""One run in so many is judged again with its metric multiplied by 1,000."""

Chance = np.random.Generator
Draw = Callable[[Chance, int], np.ndarray]


def narrow(chance: Chance, count: int) -> np.ndarray:
    return chance.normal(0, 2, count)


def wide(chance: Chance, count: int) -> np.ndarray:
    return chance.normal(0, 6, count)


def harmful_tail(chance: Chance, count: int) -> np.ndarray:
    return chance.normal(0, 3, count) - (chance.random(count) < 0.3) * chance.exponential(25, count)


def normal(chance: Chance, count: int) -> np.ndarray:
    return chance.normal(size=count)


def minus_lognormal(chance: Chance, count: int) -> np.ndarray:
    return math.exp(0.5) - chance.lognormal(size=count)


def rare_losses(chance: Chance, count: int) -> np.ndarray:
    return np.where(chance.random(count) < 0.05, -19.0, 1.0) + chance.normal(size=count)


@dataclass(frozen=True)
class World:
    """A confirmation, and what its rules promise there."""

    name: str
    effects: Draw = narrow
    """The true effects of random directions, in tasks of 120."""
    gain: float | None = 0
    """The edit's true effect, as a share of the tasks. None for one more random direction."""
    disagreement: float = 0.12
    grouped: bool = False
    """A few large groups and many small ones, in each of which an arm's luck is shared."""
    differences: Draw | None = None
    """For a metric that is not won or lost: each task's gain, with a mean of zero."""
    most: float = 1
    least: float = 0
    """These two bound how often it is confirmed; with `differences`, how often it beats the references."""


SPREADS = {"narrow": narrow, "wide": wide, "harmful tail": harmful_tail}
WORLDS = [
    *(World(f"useless; {name}", effects, most=0.05) for name, effects in SPREADS.items()),
    *(World(f"one more placebo; {name}", effects, None, most=0.06) for name, effects in SPREADS.items()),
    World("one more placebo; wide, greedy", wide, None, disagreement=0, most=0.06),
    World("useless; narrow, skewed groups", grouped=True, most=0.05),
    World("+7%; narrow", gain=0.07, least=0.9),
    World("+14%; wide", wide, 0.14),
    World("+7%; harmful tail", harmful_tail, 0.07, least=0.75),
    World("useless; a normal metric", differences=normal, most=0.07),
    World("useless; minus a lognormal", differences=minus_lognormal, most=0.07),
    World("useless; 5% large losses", differences=rare_losses, most=0.07),
]


@dataclass(frozen=True)
class Found:
    confirmed: float
    beats_references: float
    covered: float
    """How often the interval held the true gain."""
    arm_looks: float
    confirmed_by_rules_1: float
    arm_looks_by_rules_1: float
    changed_by_unit: float


class Drawn(Scores):
    """One column straight from an array, to spare the making of rows. Tasks are always the first of the plan."""

    def __init__(self, values: dict[Arm, np.ndarray], arms: Sequence[Arm], column: str = "solved") -> None:
        super().__init__([], arms)
        self._column = column
        self._values = {arm: own.astype(float).tolist() for arm, own in values.items()}
        self.columns = [] if column == "solved" else [column]

    def missing(self, tasks: Sequence[Planned], arms: Sequence[Arm] | None = None) -> list[str]:
        return []

    def values(self, arm: str, name: str, tasks: Sequence[Planned]) -> list[float | None]:
        return self._values[arm][: len(tasks)] if name == self._column else [None] * len(tasks)

    def levels(self, arm: str, name: str, tasks: Sequence[Planned]) -> set[float]:
        return set(self.values(arm, name, tasks)) - {None}


def outcomes(world: World, chance: Chance, unit: np.ndarray) -> tuple[dict[Arm, np.ndarray], float]:
    """Each arm's outcome on each task, and the edit's true gain a task."""
    if world.differences:
        changed = {arm: world.differences(chance, TASKS) for arm in ARMS[2:]}
        return dict.fromkeys(ARMS[:2], np.zeros(TASKS)) | changed, 0
    # A task is always solved, never solved, or a coin's toss.
    flaky = chance.random(TASKS) < 2 * world.disagreement
    solved = np.where(flaky, (chance.random((len(ARMS), TASKS)) < 0.5)[:, unit], chance.random(TASKS) < 0.5)
    effects = np.clip(np.concatenate([[0, 0], world.effects(chance, len(ARMS) - 2) / 120]), -0.5, 0.5)
    if world.gain is not None:
        effects[2] = world.gain
    turned = chance.random((len(ARMS), TASKS)) < 2 * np.abs(effects)[:, None]
    return dict(zip(ARMS, np.where(turned, effects[:, None] > 0, solved), strict=True)), effects[2]


def judged(plan: Sequence[Planned], values: dict[Arm, np.ndarray], metric: str) -> Judgement:
    stage = STAGE.model_copy(update={"metric": metric})
    evidence = Evidence(stage, plan, Drawn(values, stage.arms, metric), TEST, doses=dict.fromkeys(ARMS[2:], 1.0))
    return version2.judge(evidence)


def arm_looks(judgement: Judgement, arms: int) -> float:
    tasks = judgement.measures["tasks"].value
    lanes = [lane["tasks"] for lane in judgement.details.get("race", ())]
    return (arms * tasks + sum(lanes) + max(lanes, default=tasks) - tasks) / (TASKS / LOOKS)


def simulate(world: World, runs: int, seed: int = 0) -> Found:
    chance = np.random.default_rng(seed)
    sizes = 1 / np.arange(1, 81)
    names = chance.choice(80, TASKS, p=sizes / sizes.sum()) if world.grouped else np.arange(TASKS)
    pool = [Planned(str(i), group=str(name) if world.grouped else None) for i, name in enumerate(names)]
    plan = plan_confirmation(pool, TASKS, seed, LOOKS, TASKS)
    tallies, changed = [], []
    for run in range(runs):
        if world.grouped:
            plan = plan_confirmation(pool, TASKS, run, LOOKS, TASKS)
        values, true_gain = outcomes(world, chance, names[[int(task.id) for task in plan]])
        now = judged(plan, values, "score" if world.differences else "solved")
        before = version1.judge(Evidence(UNDER_RULES_1, plan, Drawn(values, UNDER_RULES_1.arms), TEST))
        gain = now.measures["gain"]
        tallies.append(
            [
                now.verdict == "confirmed",
                "race" in now.details,
                gain.low <= true_gain * now.measures["tasks"].value <= gain.high,
                arm_looks(now, len(STAGE.arms)),
                before.verdict == "confirmed",
                arm_looks(before, len(UNDER_RULES_1.arms)),
            ]
        )
        if run % RESCALED == 0:
            rescaled = {arm: 1000 * own for arm, own in values.items()}
            changed.append(judged(plan, rescaled, "score").verdict != now.verdict)
    return Found(*np.mean(tallies, axis=0).tolist(), float(np.mean(changed)))


def faults(world: World, found: Found, slack: float = 0) -> Iterator[str]:
    rate = found.beats_references if world.differences else found.confirmed
    if not world.least - slack <= rate <= world.most + slack:
        yield "the rate is out of bounds"
    if world.gain == 0 and not world.differences and found.arm_looks > found.arm_looks_by_rules_1:
        yield "it costs more than under rules 1"
    if found.changed_by_unit:
        yield "the unit changes a verdict"


def lost_tasks(chance: Chance, count: int, flips: float = 0) -> np.ndarray:
    return chance.choice([-1.0, 1.0, 0.0], count, p=[0.05 + flips, flips, 0.95 - 2 * flips])


def at_the_margin(chance: Chance, count: int, noise: Draw) -> np.ndarray:
    return -0.05 + 0.1 * noise(chance, count)


def passages(chance: Chance, count: int, rise: float) -> np.ndarray:
    """The rise in each passage's loss. They scatter as under the shipped edits, with heavier tails."""
    return math.log1p(rise) + 0.03 * chance.standard_t(5, count)


@dataclass(frozen=True)
class Guarded:
    """A guardrail with a margin of 0.05, and what its rule promises."""

    name: str
    tasks: int
    change: Draw
    text: bool = False
    most: float = 0.06
    least: float = 0


GUARDED = [
    *(Guarded(f"at the margin; {count} tasks, none won", count, lost_tasks) for count in (70, 120, 400)),
    Guarded("at the margin; 400 noisy tasks", 400, partial(lost_tasks, flips=0.06)),
    Guarded("at the margin; a normal metric", 100, partial(at_the_margin, noise=normal)),
    Guarded("at the margin; minus a lognormal", 100, partial(at_the_margin, noise=minus_lognormal)),
    Guarded("at the margin; the text", 40, partial(passages, rise=0.05), text=True),
    Guarded("harmless, 1% more perplexity; the text", 40, partial(passages, rise=0.01), text=True, most=1, least=0.98),
]


def holds(case: Guarded, runs: int, seed: int = 0) -> float:
    chance = np.random.default_rng(seed)
    guardrail = built_in("text") if case.text else Guardrail(name="g", tasks="-", metric="score", better="higher")
    plan, arms = [Planned(str(i)) for i in range(case.tasks)], arms_of(1, 0)
    held = 0
    for _ in range(runs):
        change = case.change(chance, case.tasks)
        # Where the edit does not differ, both arms solve the task.
        reference = np.where(change > 0, 0.0, 1.0) if set(change) <= {-1, 0, 1} else np.ones(case.tasks)
        scores = Drawn({arms[0]: reference, EDIT: reference + change}, arms, guardrail.metric)
        held += judge_guardrail(GuardrailEvidence(guardrail, plan, scores))[0].outcome == "holds"
    return held / runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    runs = parser.parse_args().runs
    failed = False
    print("| The edit; its placebos | Confirmed | Beats references | Interval covers | Arm-looks | Rules 1: both |")
    print("|---|--:|--:|--:|--:|--:|")
    with ProcessPoolExecutor() as pool:
        results = pool.map(simulate, WORLDS, [runs] * len(WORLDS), range(len(WORLDS)))
        for world, found in zip(WORLDS, results, strict=True):
            wrong = list(faults(world, found))
            failed |= bool(wrong)
            before = "" if world.differences else f"{found.confirmed_by_rules_1:.1%}, {found.arm_looks_by_rules_1:.0f}"
            rates = " | ".join(f"{rate:.1%}" for rate in (found.confirmed, found.beats_references, found.covered))
            print(f"| {world.name} | {rates} | {found.arm_looks:.0f} | {before} |", *wrong, flush=True)
    print("\n| The edit; its guardrail | Holds |\n|---|--:|")
    for seed, case in enumerate(GUARDED):
        rate = holds(case, runs, seed)
        wrong = [] if case.least <= rate <= case.most else ["the rate is out of bounds"]
        failed |= bool(wrong)
        print(f"| {case.name} | {rate:.1%} |", *wrong, flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
