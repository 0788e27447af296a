"""What a stage would cost."""

from collections.abc import Sequence

from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.edit.tasks import frozen_tasks
from editledger.experiments.experiment import Experiment
from editledger.experiments.kind import Workload
from editledger.formats.tasks import Task
from editledger.models.footprint import peak_bytes, weight_bytes
from editledger.models.locate import at_hand
from editledger.recipes.checkpoint import WholeCheckpoint
from editledger.record.runs import Planned, guardrail_plan
from editledger.schema.stage import Stage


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
        peak_bytes=_peak_bytes(batch, stage, tasks, arms + placebos),
    )


def _peak_bytes(batch: Sequence[Experiment[EditEntry]], stage: Stage, tasks: Sequence[Task], arms: int) -> int:
    if stage.server or stage.harness or tasks[0].kind == "outside":
        return 0
    base = batch[0].base
    checkpoint = at_hand(base, batch[0].workspace.root)
    if not checkpoint:
        return 0
    longest = max(_about_how_long(task, stage) for task in tasks)
    peak = peak_bytes(checkpoint, base.dtype, arms, longest, nf4=bool(base.quantize))
    second_model = any(isinstance(experiment.entry.edit, WholeCheckpoint) for experiment in batch)
    return peak + weight_bytes(checkpoint, base.dtype) if second_model else peak


def _about_how_long(task: Task, stage: Stage) -> int:
    """In tokens, at three characters each: a tokenizer takes seconds to load."""
    text = [task.prompt, task.messages, task.continuation, max(task.choices, key=len, default=None)]
    reply = (task.max_tokens or stage.max_tokens) if task.kind == "generation" else 0
    return sum(len(str(part)) for part in text if part) // 3 + reply
