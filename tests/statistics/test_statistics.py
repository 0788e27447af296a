"""The statistics against scipy, published constants and simulation."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import editledger
import simulate
from editledger.experiments.edit.evidence import Scores
from editledger.experiments.edit.order import plan_confirmation
from editledger.experiments.edit.rules.version1 import judge_screen
from editledger.record.runs import Planned
from editledger.schema.stage import Stage
from editledger.statistics import paired
from editledger.statistics.bootstrap import bootstrap
from editledger.statistics.sequential import design

SCREEN = Stage(name="screen", tasks="-", controls=2)


@given(st.integers(0, 400), st.integers(1, 400))
def test_exact_p_is_the_binomial_test(lost, won):
    assert paired.exact_p(lost, won) == pytest.approx(stats.binomtest(lost, lost + won).pvalue, rel=1e-9)


@given(st.integers(0, 99), st.lists(st.integers(0, 99), min_size=2, max_size=7, unique=True))
def test_direction_p_is_the_t_test_of_one_value_against_a_sample(edit, controls):
    expected = stats.ttest_ind_from_stats(
        edit, 0, 1, np.mean(controls), np.std(controls, ddof=1), len(controls), alternative="greater"
    )
    assert paired.direction_p(edit, controls) == pytest.approx(expected.pvalue, rel=1e-9)


def test_tied_controls_do_not_make_an_equal_edit_special():
    assert paired.direction_p(5, [5] * 7) == 0.5
    assert 0 < paired.direction_p(9, [5] * 7) < 0.05


def test_the_bootstrap_is_scipys_percentile_interval():
    values = [0.3, -1.2, 2.5, 0.9, 1.4, 0.1]
    ours = bootstrap(values)
    theirs = stats.bootstrap([values], np.mean, n_resamples=10_000, method="percentile", rng=np.random.default_rng(0))
    assert (ours.low, ours.high) == pytest.approx(theirs.confidence_interval)


@pytest.mark.parametrize(("won", "lost"), [(0.01, 0.0), (0.02, 0.02), (0.15, 0.05)])
def test_the_interval_covers_even_when_few_tasks_differ(won, lost):
    draws = np.random.default_rng(0).choice([1, -1, 0], (1000, 120), p=[won, lost, 1 - won - lost])
    gains = [paired.gain(row, list(map(str, range(120)))) for row in draws.tolist()]
    assert np.mean([gain.low <= 120 * (won - lost) <= gain.high for gain in gains]) > 0.935


def test_a_gain_that_lies_in_one_group_is_not_taken_for_many():
    differences, alone, together = [1] * 10 + [0] * 90, list(map(str, range(100))), [str(i // 10) for i in range(100)]
    assert paired.gain(differences, alone).low > 0 > paired.gain(differences, together).low
    assert paired.z_score(differences, differences, together) < 1.5 < paired.z_score(differences, differences, alone)


def test_the_bounds_spend_their_error_rates():
    bounds, steps = design(0.05), np.random.default_rng(0).normal(size=(200_000, 10))

    def paths(drift):
        return (steps + drift / 10**0.5).cumsum(1) / np.sqrt(np.arange(1, 11))

    assert (paths(0) >= bounds.success).any(1).mean() == pytest.approx(0.05, abs=0.002)
    z = paths(bounds.drift)
    first = ((z >= bounds.success) | (z <= bounds.futility)).argmax(1)
    assert (z >= bounds.success)[range(len(z)), first].mean() == pytest.approx(0.95, abs=0.002)
    assert bounds.success[0] == pytest.approx(stats.norm.isf(0.05 * np.log(1 + (np.e - 1) / 10)), abs=1e-4)


@pytest.mark.parametrize("world", simulate.WORLDS, ids=lambda world: world.name)
def test_the_confirmation_keeps_its_promises_in_simulation(world):
    found = simulate.simulate(world, runs=100)
    slack = 2 * (0.25 * 0.75 / 100) ** 0.5 if world.least else 0.05  # two standard errors of so few runs
    assert list(simulate.faults(world, found, slack)) == []
    assert found.covered > 0.88


@pytest.mark.parametrize("case", simulate.GUARDED, ids=lambda case: case.name)
def test_a_guardrail_keeps_its_promises_in_simulation(case):
    assert case.least - 0.02 <= simulate.holds(case, runs=200) <= case.most + 0.03


@given(st.integers(0, 999), st.integers(1, 30))
def test_statistics_do_not_depend_on_the_order_of_rows(seed, count):
    chance = random.Random(seed)
    plan = [Planned(str(i), group=str(i % 7)) for i in range(count)]
    rows = [
        {"task": task.id, "arm": arm, "solved": chance.random(), "behaviours": {"seconds": chance.expovariate(0.01)}}
        for task in plan
        for arm in SCREEN.arms
        for _ in range(3)
    ]
    before = judge_screen(SCREEN, plan, Scores(rows, SCREEN.arms))
    chance.shuffle(rows)
    chance.shuffle(plan)
    assert judge_screen(SCREEN, plan, Scores(rows, SCREEN.arms)) == before


@given(st.lists(st.integers(0, 30), min_size=1, max_size=200), st.integers(1, 250), st.integers(1, 20))
def test_a_plan_keeps_groups_whole_and_its_order_when_the_pool_grows(groups, limit, shard_size):
    pool = [Planned(str(i), group=str(group)) for i, group in enumerate(groups)]
    plan = plan_confirmation(pool, limit, 0, 10, shard_size)
    assert len({task.group for task in plan}) >= min(20, len(set(groups)), limit)
    assert plan[-1].look == 9
    for group in {task.group for task in plan}:
        assert len({task.look for task in plan if task.group == group}) == 1
    for shard in range(plan[-1].shard + 1):
        members = [task for task in plan if task.shard == shard]
        assert len(members) <= shard_size and len({task.look for task in members}) == 1
    whole, grown = (plan_confirmation(tasks, 999, 0, 10, shard_size) for tasks in (pool, [Planned("new"), *pool[::-1]]))
    assert [task.id for task in grown if task.id != "new"] == [task.id for task in whole]
    assert len(whole) == len(pool)


def test_power_agrees_with_simulating_the_screen(tmp_path):
    screen, confirm = editledger.power(disagreement=11 / 120, gain=0.05, workspace=tmp_path)
    tosses = np.random.default_rng(0).integers(2, size=(3, 100_000, 22)).sum(2)
    assert screen.passes_useless == pytest.approx((tosses[0] - (tosses[1] + tosses[2]) / 2 >= 3).mean(), abs=0.01)
    assert round(screen.passes_useless, 2) == 0.17
    [_, enough] = editledger.power(disagreement=11 / 120, tasks=confirm.tasks_needed, workspace=tmp_path)
    assert enough.detects_gain / enough.tasks == pytest.approx(0.05, rel=0.01)
