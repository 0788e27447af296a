"""Before a stage runs: which tasks it takes, and with whom it may share them."""

from collections.abc import Sequence

from editledger.errors import BadInput
from editledger.execution.outcomes import check_prompts, check_tasks
from editledger.experiments.edit.order import plan_confirmation, plan_screen
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.edit.tasks import frozen_tasks, planned_for, too_few, too_few_groups
from editledger.experiments.experiment import Experiment
from editledger.experiments.kind import Plan
from editledger.formats.tasks import Task, read_frozen
from editledger.record.files import Json, sha256_file
from editledger.record.held_out import HELD_OUT_EVENTS, HeldOut, TaskSet
from editledger.record.log import records
from editledger.record.runs import Planned
from editledger.record.values import SequentialTest
from editledger.schema.stage import Stage
from editledger.statistics.sequential import LOOKS, design


def plan_stage(batch: Sequence[Experiment[EditEntry]], name: str) -> Plan:
    """One plan for all entries of a batch."""
    stage = batch[0].entry.stage_named(name)
    frozen = frozen_tasks(batch[0].record, stage)
    if name == "screen":
        return Plan(plan_screen(planned_for(stage, frozen), stage.shard_size or 1))
    return _plan_confirmation(batch, stage, frozen)


def _plan_confirmation(batch: Sequence[Experiment[EditEntry]], stage: Stage, frozen: list[Task]) -> Plan:
    first = batch[0]
    try:
        added, fault = _added_since_freeze(first, stage, frozen), ""
    except BadInput as error:  # a file that is gone or spoilt harms no frozen entry
        added, fault = [], f" Only the frozen pool counts, since: {error}"
    pool = list({task.content: task for task in planned_for(stage, [*frozen, *added])}.values())  # repeats count once
    held_out = HeldOut(records(first.workspace, HELD_OUT_EVENTS))
    spent = {task for experiment in batch for task in held_out.spent_for(experiment.name, pool)}
    fresh = [task for task in pool if stage.reuse or task not in spent]
    limit = stage.limit or 1
    shortage = too_few(stage, len(fresh), len(pool))
    if shortage:
        raise BadInput(shortage + fault)
    tasks = plan_confirmation(fresh, limit, stage.seed, LOOKS, stage.shard_size or 1)
    alpha = stage.alpha / len(batch)
    require_enough_groups(stage, tasks, alpha)

    screens = [frozen_tasks(experiment.record, experiment.entry.stage_named("screen")) for experiment in batch]
    screened = {task.group for screen in screens for task in screen}
    labels = {
        "reused": any(task in spent for task in tasks),
        "fewer tasks than planned": len(tasks) < limit,
        "pool grown since the freeze": bool(added),
        "shares groups with the screen": any(task.group and task.group in screened for task in tasks),
    }
    test = SequentialTest(alpha=alpha, success=design(alpha).success, futility=design(alpha).futility)
    grown = (first.workspace.material(stage.tasks).read_bytes(), stage.tasks) if added else None
    return Plan(tasks, [label for label, applies in labels.items() if applies], test, grown)


def require_enough_groups(stage: Stage, tasks: Sequence[Planned | Task], alpha: float) -> None:
    shortage = too_few_groups(stage, tasks, alpha)
    if shortage:
        raise BadInput(shortage)


def _added_since_freeze(experiment: Experiment[EditEntry], stage: Stage, frozen: list[Task]) -> list[Task]:
    if stage.set:
        return []
    known = TaskSet(planned_for(stage, frozen))
    now = read_frozen(experiment.workspace.material(stage.tasks), stage)
    new = {task.id for task in planned_for(stage, now) if task not in known}
    added = [task for task in now if task.id in new and task.kind == frozen[0].kind]
    if added:
        require_runnable(experiment, stage, added)
    return added


def require_runnable(experiment: Experiment[EditEntry], stage: Stage, tasks: list[Task]) -> None:
    """A task that enters a recorded plan can never leave it."""
    check_tasks(stage, tasks, judged_by=stage.metric or "solved")
    if tasks[0].kind != "outside" and not stage.harness:
        check_prompts(stage, tasks, experiment.tokens)


def conditions(experiment: Experiment[EditEntry], name: str) -> Json:
    """All that decides what the references do, and on which tasks."""
    stage = experiment.entry.stage_named(name)
    settings = stage.model_dump(exclude={"name", "controls", "behaviours", "advance", "harm", "placebos"})
    for key in ("tasks", "protocol"):
        if settings[key]:
            settings[key] = sha256_file(experiment.material(settings[key]))
    if stage.scorer_function:
        settings["scorer"] = experiment.code(stage.scorer_function)
    return {
        "base": experiment.record.frozen.base["sha256"],
        **experiment.entry.base.model_dump(include={"dtype", "template", "date", "bos"}),
        "champion": experiment.champions,
        "stage": name,
        "harness's files": (experiment.record.frozen.harness_files or {}).get(name),
        **settings,
    }
