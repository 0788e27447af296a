"""A batch's run: ask the rules what they still need, execute those shards, record them, and ask again."""

from collections.abc import Sequence

from editledger.execution.runner import Finished, Runner, Shard
from editledger.experiments.edit.evidence import Needed, evidence_of
from editledger.experiments.edit.rules import RULES
from editledger.experiments.edit.runners import runner_for
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.edit.tasks import tasks_of_run
from editledger.experiments.running import Running
from editledger.record.events import Probe, Result
from editledger.record.runs import Judgement, plan_of
from editledger.record.values import Proof

EditRun = Running[EditEntry]


def judge(run: EditRun) -> Judgement | Needed:
    rules = RULES[run.record.frozen.rules]
    return rules.judge(evidence_of(run.record, run.experiment.entry, run.start))


def run_batch(runs: Sequence[EditRun]) -> None:
    first = runs[0]
    stage = first.experiment.entry.stage_named(first.start.stage)
    repeat = sum(result.stage == stage.name for result in first.record.all(Result))
    with runner_for([run.experiment for run in runs], stage, repeat) as runner:
        _prove_live(runner, runs, "before")
        while runs:
            outcomes = {run: judge(run) for run in runs}
            judged = {run: outcome for run, outcome in outcomes.items() if isinstance(outcome, Judgement)}
            needs = {run: outcome for run, outcome in outcomes.items() if isinstance(outcome, Needed)}
            _prove_live(runner, list(judged), "after")
            for run, judgement in judged.items():
                run.finish(judgement)
            if needs:
                _execute(runner, needs)
            runs = list(needs)


def _execute(runner: Runner, needs: dict[EditRun, Needed]) -> None:
    """Each shard runs once, with the arms of every entry that lacks it."""
    first = next(iter(needs))
    stage = first.experiment.entry.stage_named(first.start.stage)
    plan = plan_of(first.record, first.start)
    tasks = tasks_of_run(first.record, stage, first.start)
    lacking = {run: _lacking(run, needed) for run, needed in needs.items()}
    shards = []
    for number in sorted(set().union(*lacking.values())):
        arms = [arm.in_batch(run.experiment.name) for run in needs if number in lacking[run] for arm in needs[run].arms]
        members = [tasks[task.id] for task in plan if task.shard == number]
        shards.append(Shard(number, members, list(dict.fromkeys(arms))))

    what = f"Running the {stage.name} of {', '.join(run.experiment.name for run in needs)}"
    done = sum(task.shard < shards[0].number for task in plan)
    first.experiment.runtime.tell(what, done, len(plan))
    for finished in runner.run(shards):
        for run in needs:
            if finished.shard.number in lacking[run]:
                _keep(run, finished)
        done += len(finished.shard.tasks)
        first.experiment.runtime.tell(what, done, len(plan))


def _lacking(run: EditRun, needed: Needed) -> set[int]:
    return {number for number in {task.shard for task in needed.tasks} if not run.has_shard(number)}


def _keep(run: EditRun, finished: Finished) -> None:
    own = {str(arm.in_batch(run.experiment.name)): arm for arm in run.start.arms}
    run.keep_shard(
        finished.shard.number,
        [row | {"arm": own[row["arm"]]} for row in finished.rows if row["arm"] in own],
        finished.where,
        probe=_own_part(run, finished.proof) if finished.proof else None,
        logs={own[arm]: log for arm, log in finished.logs.items() if log and arm in own},
    )


def _prove_live(runner: Runner, runs: Sequence[EditRun], when: str) -> None:
    proof = runner.prove_live() if runs else None
    if proof:
        for run in runs:
            run.record.append(Probe(run=run.start.hash, when=when, arms=_own_part(run, proof)))


def _own_part(run: EditRun, proof: Proof) -> Proof:
    return {arm: proof[arm.in_batch(run.experiment.name)] for arm in run.start.arms}
