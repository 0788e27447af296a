"""What a stage would cost."""

from collections.abc import Sequence

from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.edit.tasks import frozen_tasks
from editledger.experiments.experiment import Experiment
from editledger.experiments.kind import Workload
from editledger.record.runs import Planned, guardrail_plan


def workload(batch: Sequence[Experiment[EditEntry]], name: str, plan: Sequence[Planned]) -> Workload:
    stages = {experiment.name: experiment.entry.stage_named(name) for experiment in batch}
    stage = stages[batch[0].name]
    arms = len({arm.in_batch(entry) for entry, own in stages.items() for arm in own.arms})
    placebos = sum(own.placebos or 0 for own in stages.values())
    tasks = frozen_tasks(batch[0].record, stage)
    rows = stage.samples * len(plan)
    tokens = 0
    if tasks[0].kind == "generation":
        budgets = {task.id: task.max_tokens for task in tasks}
        tokens = stage.samples * sum(budgets.get(task.id) or stage.max_tokens for task in plan)

    guardrails: dict[str, list[str]] = {}
    guardrail_rows = 0
    for experiment in batch:
        samples = {guardrail.name: guardrail.samples for guardrail in experiment.entry.guardrail}
        for guardrail, frozen in experiment.record.frozen.guardrails.items():
            guardrails[guardrail] = [task.id for task in guardrail_plan(experiment.record, guardrail)]
            guardrail_rows += len(frozen["arms"]) * samples.get(guardrail, 1) * len(guardrails[guardrail])
    return Workload(
        arms=arms,
        rows=arms * rows,
        most_new_tokens=arms * tokens,
        guardrails=guardrails,
        guardrail_rows=guardrail_rows,
        placebos=placebos,
        most_placebo_rows=placebos * rows,
        most_placebo_tokens=placebos * tokens,
    )
