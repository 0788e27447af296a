"""The parts of a run: the stage's own arms, each guardrail, and the race against the placebos."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from editledger.errors import LedgerError, Unfinished
from editledger.execution.trial import Trial
from editledger.experiments.edit.evidence import guardrails_of
from editledger.experiments.edit.guardrails import as_stage
from editledger.experiments.edit.runners import from_the_base, trial_of
from editledger.experiments.edit.schema import DRIFT, EditEntry
from editledger.experiments.edit.tasks import guardrail_tasks, tasks_of_run
from editledger.experiments.running import Running
from editledger.formats.tasks import Task
from editledger.record.events import Result, Unmeasured
from editledger.record.redaction import scrubbed
from editledger.record.runs import Planned, guardrail_plan, plan_of
from editledger.schema.arms import EDIT, Arm, with_role
from editledger.schema.stage import Stage

EditRun = Running[EditEntry]


@dataclass(frozen=True)
class Part:
    """Arms and the tasks that they may meet."""

    title: str
    trial: Trial
    plan: Sequence[Planned]
    tasks: Mapping[str, Task]
    guardrail: str | None = None


def _stage(run: EditRun) -> Stage:
    return run.experiment.entry.stage_named(run.start.stage)


def _repeat(run: EditRun) -> int:
    return sum(result.stage == run.start.stage for result in run.record.all(Result))


def _on_stage_tasks(title: str, trial: Trial, run: EditRun) -> Part:
    return Part(title, trial, plan_of(run.record, run.start), tasks_of_run(run.record, _stage(run), run.start))


def stage_part(runs: Sequence[EditRun]) -> Part:
    first = runs[0]
    trial = trial_of([run.experiment for run in runs], _stage(first), _repeat(first))
    names = ", ".join(run.experiment.name for run in runs)
    return _on_stage_tasks(f"Running the {first.start.stage} of {names}", trial, first)


def race_part(run: EditRun) -> Part:
    """The references meet no task here. They are what shows each placebo to be live."""
    stage = _stage(run)
    arms = [*with_role("reference", stage.arms), EDIT, *stage.placebo_arms]
    trial = trial_of([run.experiment], stage, _repeat(run), arms)
    return _on_stage_tasks(f"Racing {run.experiment.name} against its placebos", trial, run)


def guardrail_part(run: EditRun, name: str) -> Part | None:
    """None, with the reason recorded, if it needs a base that cannot be loaded here and the verdict can do without."""
    experiment, record = run.experiment, run.record
    guardrail = guardrails_of(record, experiment.entry)[name]
    tasks = guardrail_tasks(record, guardrail)
    stage = as_stage(guardrail, _stage(run), tasks[0].kind, imported=run.start.source == "imported")
    if run.start.source != "local" and not (stage.server or stage.harness or experiment.runtime.scheduler):
        try:
            experiment.require_loadable()
        except LedgerError as error:
            if _stage(run).placebos or (stage.name == "confirm" and guardrail in experiment.entry.guardrail):
                raise Unfinished(
                    f"The guardrail {name!r} must run on the base, which cannot be loaded here: {error} "
                    "What was measured is kept. Repeat the command on a machine where the base fits."
                ) from None
            record.append(Unmeasured(run=run.start.hash, guardrail=name, reason=scrubbed(str(error))))
            return None
    trial = trial_of([experiment], stage, _repeat(run), list(map(Arm, record.frozen.guardrails[name]["arms"])))
    return Part(
        title=f"Measuring the guardrail {name} of {experiment.name}",
        trial=from_the_base(trial) if name == DRIFT else trial,
        plan=guardrail_plan(record, name),
        tasks={task.id: task for task in tasks},
        guardrail=name,
    )
