"""How often the confirmation rule is fooled, and how many tasks it uses. Seeded; the product's own judge decides.

python tools/simulate.py [--runs 2000]
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from editledger.experiments.edit.evidence import Scores
from editledger.experiments.edit.order import plan_confirmation
from editledger.experiments.edit.power import stage_power
from editledger.experiments.edit.rules.version1 import judge_confirmation
from editledger.record.runs import Planned
from editledger.schema.stage import Stage
from editledger.statistics.sequential import LOOKS, POWER, design

TASKS = 960
STAGE = Stage(name="confirm", tasks="-", controls=7)
DESIGN = design(STAGE.alpha)
FIXED = TASKS * ((NormalDist().inv_cdf(1 - STAGE.alpha) + NormalDist().inv_cdf(POWER)) / DESIGN.drift) ** 2
"""The tasks that a single test of the same error rate and power would need."""


@dataclass(frozen=True)
class World:
    name: str
    disagreement: float = 0.1
    """The share of tasks on which identical arms differ."""
    spread: float = 0
    """Of the true effects of random directions, edit included, in tasks of 120."""
    gain: float = 0
    """The edit's own effect, as a share of the tasks."""
    grouped: bool = False
    """A few large groups and many small ones, in each of which an arm's luck is shared."""
    most_false: float | None = 0.05


WORLDS = [
    *(World(f"useless, {share:.0%} disagreement", share) for share in (0.02, 0.1, 0.3)),
    *(World(f"skewed groups, {share:.0%} disagreement", share, grouped=True, most_false=0.07) for share in (0.1, 0.3)),
    *(World(f"a random direction, spread {spread}", spread=spread, most_false=0.07) for spread in (2, 4, 6)),
    *(World(f"greedy, random direction, spread {s}", 0, spread=s, most_false=0.07) for s in (2, 6)),
    *(
        World(
            f"designed gain, {s:.0%} disagreement",
            s,
            gain=stage_power(STAGE, TASKS, s, "").detects_gain / TASKS,
            most_false=None,
        )
        for s in (0.02, 0.1, 0.3)
    ),
]


@dataclass(frozen=True)
class Found:
    confirmed: float
    beats_references: float
    tasks_used: float
    """As a share of the fixed test's."""
    covered: float
    """How often the interval held the true gain."""


class Drawn(Scores):
    """Scores straight from an array, to spare the making of rows."""

    def __init__(self, solved: np.ndarray) -> None:
        super().__init__([], STAGE.arms)
        self._solved = dict(zip(STAGE.arms, solved.astype(float).tolist(), strict=True))

    def missing(self, tasks: Sequence[Planned]) -> list[str]:
        return []

    def column(self, arm: str, name: str, tasks: Sequence[Planned]) -> list[float]:
        return self._solved[arm][: len(tasks)]


def simulate(world: World, runs: int, seed: int = 0) -> Found:
    chance = np.random.default_rng(seed)
    sizes = 1 / np.arange(1, 81)
    names = chance.choice(80, TASKS, p=sizes / sizes.sum()) if world.grouped else np.arange(TASKS)
    pool = [Planned(str(i), group=str(name) if world.grouped else None) for i, name in enumerate(names)]
    test, arms, tallies = {"alpha": STAGE.alpha, **vars(DESIGN)}, len(STAGE.arms), []
    plan = plan_confirmation(pool, TASKS, seed, LOOKS, TASKS)
    for run in range(runs):
        if world.grouped:
            plan = plan_confirmation(pool, TASKS, run, LOOKS, TASKS)
        unit = names[[int(task.id) for task in plan]]
        # A task is always solved, never solved, or a coin's toss.
        flaky, easy = chance.random(TASKS) < 2 * world.disagreement, chance.random(TASKS) < 0.5
        solved = np.where(flaky, (chance.random((arms, TASKS)) < 0.5)[:, unit], easy)
        effects = np.concatenate([[0, 0], chance.normal(0, world.spread / 120, arms - 2)])
        effects[2] += world.gain
        turned = chance.random((arms, TASKS)) < 2 * np.abs(effects)[:, None]
        solved = np.where(turned, effects[:, None] > 0, solved)

        judgement = judge_confirmation(STAGE, plan, Drawn(solved), test)
        if not judgement:
            raise RuntimeError("The test did not stop.")
        used, gain = judgement.measures["tasks"].value, judgement.measures["gain"]
        beats = judgement.verdict in ("confirmed", "not-specific")
        tallies.append(
            [judgement.verdict == "confirmed", beats, used / FIXED, gain.low <= effects[2] * used <= gain.high]
        )
    return Found(*np.mean(tallies, axis=0).tolist())


def faults(world: World, found: Found, slack: float = 0) -> list[str]:
    wrong = ["too many false confirmations"] if world.most_false and found.confirmed > world.most_false + slack else []
    plain = replace(world, gain=0, most_false=None) == World(world.name, world.disagreement, most_false=None)
    return wrong + (["too many tasks"] if plain and found.tasks_used > 0.7 else [])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    runs, failed = parser.parse_args().runs, False
    print("| The edit is | Confirmed | Beats references | Tasks used | Interval covers |\n|---|--:|--:|--:|--:|")
    for number, world in enumerate(WORLDS):
        found = simulate(world, runs, number)
        print(
            f"| {world.name} |",
            *(f"{value:.1%} |" for value in vars(found).values()),
            *faults(world, found),
            flush=True,
        )
        failed |= bool(faults(world, found))
    sys.exit(failed)
