"""What a stage would cost."""

from collections.abc import Sequence

from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.edit.tasks import frozen_tasks
from editledger.experiments.experiment import Experiment
from editledger.experiments.kind import Workload
from editledger.record.runs import Planned


def workload(batch: Sequence[Experiment[EditEntry]], name: str, plan: Sequence[Planned]) -> Workload:
    stage = batch[0].entry.stage_named(name)
    arms = len({arm.in_batch(each.name) for each in batch for arm in each.entry.stage_named(name).arms})
    tasks = frozen_tasks(batch[0].record, stage)
    tokens = 0
    if tasks[0].kind == "generation":
        budgets = {task.id: task.max_tokens for task in tasks}
        tokens = sum(budgets.get(task.id) or stage.max_tokens for task in plan)
    return Workload(arms, arms * stage.samples * len(plan), arms * stage.samples * tokens)
