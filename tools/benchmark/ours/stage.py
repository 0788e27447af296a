"""A frozen screen, in the shards that the product plans for it."""

from dataclasses import replace
from itertools import groupby

from benchmark.child import Clock, Json
from editledger.execution.local import Local
from editledger.execution.outcomes import run_shard
from editledger.execution.trial import Trial
from editledger.experiments.edit.plan import plan_stage
from editledger.experiments.edit.runners import trial_of
from editledger.experiments.experiment import Experiment
from editledger.experiments.runtime import Runtime
from editledger.formats.tasks import read_tasks
from editledger.models.memory import reusing_buffers
from editledger.models.tokens import Request


def _load(job: Json, clock: Clock) -> tuple[Experiment, Trial, Local]:
    experiment = Experiment(Runtime(job["workspace"], job["device"]), job["entry"])
    trial = trial_of([experiment], experiment.entry.stage_named("screen"), 0)
    backend = Local(experiment.engine, trial.champion, trial.increments)
    clock.loaded()
    return experiment, trial, backend


def _role(arm: str) -> str:
    return arm.partition("@")[0]


def _screen(job: Json, clock: Clock, column: str) -> Json:
    """By arm, one column of the outcomes, in the order of the job's tasks."""
    experiment, trial, backend = _load(job, clock)
    tasks, arms = {t.id: t for t in read_tasks(experiment.material(trial.stage.tasks))}, list(trial.increments)
    plan = groupby(plan_stage([experiment], "screen").tasks, key=lambda task: task.shard)
    shards = [[tasks[task.id] for task in members] for _, members in plan]
    run_shard(backend, trial, [replace(task, max_tokens=3) for task in shards[0][:2]], arms)
    with clock.timing(), reusing_buffers():  # as a run does
        rows = [row for shard in shards for row in run_shard(backend, trial, shard, arms)]
    found = {(row["arm"], row["task"]): row[column] for row in rows}
    return {_role(arm): [found[arm, task["id"]] for task in job["tasks"]] for arm in arms}


def replies(job: Json, clock: Clock) -> Json:
    return _screen(job, clock, "reply")


def choices(job: Json, clock: Clock) -> Json:
    return _screen(job, clock, "log_probs")


def step(job: Json, clock: Clock) -> Json:
    _, trial, backend = _load(job, clock)
    arms = list(trial.increments)
    by_prompt = clock.per_step(
        lambda budget: backend.generate(arms, [Request(prompt, budget) for prompt in job["prompts"]], 0), job["steps"]
    )
    return dict(zip(map(_role, arms), zip(*by_prompt, strict=True), strict=True))
