"""A batch's run: ask the rules what they still need, execute those shards, record them, and ask again."""

from collections.abc import Mapping, Sequence

from editledger.errors import CheckFailed, InvalidRun
from editledger.execution.imported import is_outage
from editledger.execution.runner import Finished, Runner, Shard
from editledger.experiments.edit.evidence import Needed, evidence_of
from editledger.experiments.edit.parts import EditRun, Part, guardrail_part, race_part, stage_part
from editledger.experiments.edit.rules import RULES
from editledger.experiments.edit.runners import runner_for
from editledger.record.events import Probe
from editledger.record.files import Json
from editledger.record.runs import Judgement, rows_of
from editledger.record.values import Proof
from editledger.schema.arms import Arm


def judge(run: EditRun) -> Judgement | Needed:
    rules = RULES[run.record.frozen.rules]
    return rules.judge(evidence_of(run.record, run.experiment.entry, run.start))


def run_batch(runs: Sequence[EditRun]) -> None:
    """The entries meet the references together. Each then goes through its own guardrails and placebos."""
    part = stage_part(runs)
    with runner_for(runs[0].experiment, part.trial) as runner:
        _prove_live(runner, runs, "before")
        while needs := _against_references(runs):
            _execute(runner, part, needs)
        _prove_live(runner, runs, "after")
    for run in runs:
        _see_through(run)


def _against_references(runs: Sequence[EditRun]) -> dict[EditRun, Needed]:
    outcomes = {run: judge(run) for run in runs}
    needs = {run: outcome for run, outcome in outcomes.items() if isinstance(outcome, Needed)}
    return {run: needed for run, needed in needs.items() if not (needed.guardrail or needed.placebos)}


def _see_through(run: EditRun) -> None:
    _require_no_outage(run)
    outcome = judge(run)
    while isinstance(outcome, Needed) and outcome.guardrail:
        measure_guardrail(run, outcome)
        outcome = judge(run)
    if isinstance(outcome, Needed):
        part = race_part(run)
        with runner_for(run.experiment, part.trial) as runner:
            _prove_live(runner, [run], "before")
            while isinstance(outcome, Needed):
                _execute(runner, part, {run: outcome})
                outcome = judge(run)
            _prove_live(runner, [run], "after")
    _require_no_outage(run)
    run.finish(outcome)


def _require_no_outage(run: EditRun) -> None:
    """A harness looks at each shard, which may be too small to tell."""
    if run.start.source != "harness":
        return
    for guardrail in (None, *run.record.frozen.guardrails):
        by_arm: dict[str, list[Json]] = {}
        for row in rows_of(run.record, run.start, guardrail):
            by_arm.setdefault(row["arm"], []).append(row)
        for arm, rows in by_arm.items():
            if is_outage(rows):
                raise InvalidRun(f"The harness reported an error on every task of {arm}, which is an outage.")


def measure_guardrail(run: EditRun, needed: Needed) -> None:
    part = guardrail_part(run, needed.guardrail or "")
    if part:
        with runner_for(run.experiment, part.trial) as runner:
            runner.prove_live()  # an edit that is not applied would hold every guardrail
            _execute(runner, part, {run: needed})


def _execute(runner: Runner, part: Part, needs: Mapping[EditRun, Needed]) -> None:
    """Each shard runs once, with the arms that any entry lacks there."""
    lacking = {run: _lacking(run, needed) for run, needed in needs.items()}
    shards = []
    for number in sorted(set().union(*lacking.values())):
        arms = [arm.in_batch(run.experiment.name) for run in needs for arm in lacking[run].get(number, ())]
        tasks = [part.tasks[task.id] for task in part.plan if task.shard == number]
        shards.append(Shard(number, tasks, list(dict.fromkeys(arms))))
    if not shards:
        raise CheckFailed("A recorded shard lacks some of its outcomes.")

    tell = next(iter(needs)).experiment.runtime.tell
    done = {task.id for task in part.plan if task.shard < shards[0].number}
    tell(part.title, len(done), len(part.plan))
    for finished in runner.run(shards):
        for run in needs:
            _keep(run, finished, lacking[run].get(finished.shard.number, []), part.guardrail)
        done.update(task.id for task in finished.shard.tasks)
        tell(part.title, len(done), len(part.plan))


def _lacking(run: EditRun, needed: Needed) -> dict[int, list[Arm]]:
    done = run.arms_done(needed.guardrail)
    numbers = {task.shard for task in needed.tasks}
    arms = {number: [arm for arm in needed.arms if arm not in done.get(number, ())] for number in numbers}
    return {number: own for number, own in arms.items() if own}


def _keep(run: EditRun, finished: Finished, lacking: Sequence[Arm], guardrail: str | None) -> None:
    named = {str(arm.in_batch(run.experiment.name)): arm for arm in lacking}
    own = {name: arm for name, arm in named.items() if name in finished.shard.arms}
    if own:
        run.keep_shard(
            finished.shard.number,
            [row | {"arm": own[row["arm"]]} for row in finished.rows if row["arm"] in own],
            finished.where,
            arms=list(own.values()),
            guardrail=guardrail,
            probe=_own_part(run, finished.proof) if finished.proof else None,
            logs={own[arm]: log for arm, log in finished.logs.items() if log and arm in own},
            transcripts={own[arm]: rows for arm, rows in finished.transcripts.items() if rows and arm in own},
        )


def _prove_live(runner: Runner, runs: Sequence[EditRun], when: str) -> None:
    proof = runner.prove_live()
    if proof:
        for run in runs:
            run.record.append(Probe(run=run.start.hash, when=when, arms=_own_part(run, proof)))


def _own_part(run: EditRun, proof: Proof) -> Proof:
    own = [arm for arm in map(Arm, proof) if arm == arm.own_name.in_batch(run.experiment.name)]
    return {arm.own_name: proof[arm] for arm in own}
