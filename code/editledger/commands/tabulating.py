"""outcomes: an entry's observations as one tidy table."""

from editledger.errors import BadInput, suggest
from editledger.record.events import Failure, Start
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.runs import ending, guardrail_plan, plan_of, rows_of
from editledger.record.workspace import Where, Workspace


def outcomes(entry: str, *, guardrail: str | None = None, workspace: Where = ".") -> list[Json]:
    """One row for each task, arm and sample, ready for `pandas.DataFrame`. Invalid runs are left out."""
    place = Workspace.find(workspace)
    record = Record(place, place.entry_name(entry))
    record.require_intact()
    if guardrail and guardrail not in record.frozen.guardrails:
        raise BadInput(f"{record.name} has no guardrail {guardrail!r}. {suggest(guardrail, record.frozen.guardrails)}")
    table = []
    for start in record.all(Start):
        if isinstance(ending(record, start), Failure):
            continue
        plan = guardrail_plan(record, guardrail) if guardrail else plan_of(record, start)
        described = {task.id: {**task.columns, "group": task.group} for task in plan}
        run = {"stage": start.stage, "batch": start.batch, "replicate": start.replicate}
        for row in rows_of(record, start, guardrail):
            behaviours = row.pop("behaviours", {})
            further = described.get(row.get("task", ""), {}) | behaviours
            table.append(run | row | {key: value for key, value in further.items() if key not in run | row})
    return table
