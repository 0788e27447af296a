"""An entry's guardrails at the freeze: read, checked against what was tuned on, and kept."""

from pathlib import Path

from editledger.errors import BadInput, some
from editledger.execution.servers import SERVERS
from editledger.experiments.edit.evidence import built_in
from editledger.experiments.edit.order import plan_screen
from editledger.experiments.edit.schema import DRIFT, TEXT, EditEntry
from editledger.experiments.edit.tasks import planned
from editledger.experiments.experiment import Experiment
from editledger.formats.tasks import Task, read_passages, read_tasks
from editledger.record.events import Fit, Freeze, Tuning
from editledger.record.files import json_lines
from editledger.record.held_out import lineage, read_by
from editledger.record.log import records
from editledger.record.runs import Planned, plan_bytes
from editledger.record.values import FrozenGuardrail
from editledger.schema.arms import arms_of
from editledger.schema.stage import Guardrail, Stage
from editledger.schema.tasks import TaskSettings

_BUILT_IN_TEXT = Path(__file__).with_name("guardrail-text.txt")


def default_shard_size(tasks: list[Task]) -> int:
    return 250 if tasks[0].kind in ("choice", "text") else 60


def draft_guardrails(experiment: Experiment[EditEntry], entry: EditEntry) -> list[tuple[Guardrail, list[Task]]]:
    """The built-in ones first. A line of champions must not drift a margin at a time."""
    text = read_passages(_BUILT_IN_TEXT)
    found = [(built_in(name), text) for name in ([TEXT, DRIFT] if experiment.champions else [TEXT])]
    for guardrail in entry.guardrail:
        path = experiment.material(guardrail.text or guardrail.tasks or "")
        found.append((guardrail, read_passages(path) if guardrail.text else read_tasks(path, guardrail)))
    return found


def freeze_guardrails(
    experiment: Experiment[EditEntry], entry: EditEntry, parents: list[str]
) -> tuple[dict[str, FrozenGuardrail], dict[str, str]]:
    """What the freeze says of each, and the snapshots with their hashes."""
    workspace = experiment.workspace
    ledger = records(workspace, (Tuning, Freeze))
    tunings = [event for name in lineage(ledger, [experiment.name, *parents]) for event in ledger[name].all(Tuning)]
    frozen = {}
    files: dict[str, str] = {}
    for guardrail, tasks in draft_guardrails(experiment, entry):
        plan = plan_screen(planned(tasks, guardrail.tasks or f"text {guardrail.text}"), default_shard_size(tasks))
        _require_unread(guardrail, plan, tunings)
        if guardrail.tasks:
            kept = workspace.snapshot(experiment.material(guardrail.tasks).read_bytes(), guardrail.tasks)
        else:
            kept = workspace.snapshot(
                json_lines({"id": t.id, "continuation": t.continuation} for t in tasks), "x.jsonl"
            )
        kept_plan = workspace.snapshot(plan_bytes(plan), "plan.jsonl")
        files |= dict([kept, kept_plan])
        outside = tasks[0].kind == "outside"
        references = 2 if outside or guardrail.temperature else 1  # a second helps only where arms are noisy
        arms = list(map(str, arms_of(references, 0)))
        frozen[guardrail.name] = FrozenGuardrail(tasks=kept[0], plan=kept_plan[0], arms=arms, outside=outside)
    return frozen, files


def _require_unread(guardrail: Guardrail, plan: list[Planned], tunings: list[Tuning]) -> None:
    """No fit may have read a guardrail. A text, which every dose is tuned against, may not have been pre-tested on."""
    read = read_by(event for event in tunings if guardrail.text or isinstance(event, Fit))
    spent = [task.id for task in plan if task in read]
    if spent:
        raise BadInput(
            f"This entry or an ancestor was {'tuned' if guardrail.text else 'fitted'} on {some(spent)} of the "
            f"guardrail {guardrail.name!r}, which could then not show what the edit breaks. Keep the two apart."
        )


def as_stage(guardrail: Guardrail, stage: Stage, kind: str, *, imported: bool = False) -> Stage:
    """How a guardrail's tasks run beside a stage: as the stage's own do where that can be, and otherwise locally."""
    server, harness = None, None
    if kind == "outside":
        server, harness = stage.server, stage.harness
    elif stage.server and not imported and (kind == "generation" or SERVERS[stage.server.kind].scores_text):
        server = stage.server
    settings = guardrail.model_dump(include={*TaskSettings.model_fields, "metric", "better"})
    placed = {"name": stage.name, "tasks": guardrail.tasks or guardrail.name, "server": server, "harness": harness}
    return Stage.model_validate(settings | placed)
