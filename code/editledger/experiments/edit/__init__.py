"""An edit: a change to the weights, with matched controls, judged on tasks against references."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from editledger.errors import BadInput
from editledger.experiments.edit.evidence import evidence_of
from editledger.experiments.edit.flips import flips
from editledger.experiments.edit.rules import RULES
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.edit.tasks import pool_now, too_few, too_few_groups
from editledger.experiments.kind import Kind, Plan, Resolved, Workload
from editledger.record.events import Freeze, Start
from editledger.record.files import Json
from editledger.record.held_out import HeldOut
from editledger.record.log import Record
from editledger.record.runs import Judgement, Planned
from editledger.record.view import Flip
from editledger.schema.arms import Arm
from editledger.schema.stage import Stage

if TYPE_CHECKING:
    from editledger.experiments.experiment import Experiment
    from editledger.experiments.running import Running
    from editledger.pages.teller import Teller


class EditKind(Kind[EditEntry]):
    name = "edit"
    entry_type = EditEntry
    rule_versions = RULES.keys()

    def resolve(self, experiment: Experiment[EditEntry]) -> Resolved[EditEntry]:
        from editledger.experiments.edit.freeze import resolve

        return resolve(experiment)

    def prepare(
        self, experiment: Experiment[EditEntry], entry: EditEntry, freeze: Freeze
    ) -> tuple[Freeze, dict[str, str]]:
        from editledger.experiments.edit.freeze import prepare

        return prepare(experiment, entry, freeze)

    def plan(self, batch: Sequence[Experiment[EditEntry]], stage: str) -> Plan:
        from editledger.experiments.edit.plan import plan_stage

        return plan_stage(batch, stage)

    def conditions(self, experiment: Experiment[EditEntry], stage: str) -> Json:
        from editledger.experiments.edit.plan import conditions

        return conditions(experiment, stage)

    def arms(self, experiment: Experiment[EditEntry], stage: str) -> list[Arm]:
        return experiment.entry.stage_named(stage).arms

    def workload(self, batch: Sequence[Experiment[EditEntry]], stage: str, tasks: Sequence[Planned]) -> Workload:
        from editledger.experiments.edit.workload import workload

        return workload(batch, stage, tasks)

    def source(self, experiment: Experiment[EditEntry], stage: str) -> str:
        from editledger.experiments.edit.runners import source_of

        return source_of(experiment, stage)

    def run(self, runs: Sequence[Running[EditEntry]]) -> None:
        from editledger.experiments.edit.run import run_batch

        run_batch(runs)

    def judge(self, record: Record, entry: EditEntry, start: Start) -> Judgement | None:
        outcome = RULES[record.frozen.rules].judge(evidence_of(record, entry, start))
        return outcome if isinstance(outcome, Judgement) else None

    @property
    def teller(self) -> Teller:
        from editledger.experiments.edit.page import EditTeller

        return EditTeller()

    def flips(self, record: Record, entry: EditEntry, start: Start) -> list[Flip]:
        return flips(record, entry, start)

    def pools(self, record: Record) -> dict[str, Callable[[], list[Planned]]]:
        def read(stage: Json) -> list[Planned]:
            return pool_now(record, Stage.model_validate(stage))

        confirmations = [stage for stage in record.frozen.entry["stage"] if stage["name"] == "confirm"]
        return {stage["set"] or stage["tasks"]: partial(read, stage) for stage in confirmations}

    def shortage(self, record: Record, entry: EditEntry, held_out: HeldOut) -> str | None:
        stage = entry.stage_named("confirm")
        pool = list({task.content: task for task in pool_now(record, stage)}.values())
        spent = set() if stage.reuse else set(held_out.spent_for(record.name, pool))
        fresh = [task for task in pool if task not in spent]
        return too_few(stage, len(fresh), len(pool)) or too_few_groups(stage, fresh, stage.alpha)


KIND = EditKind()


def is_edit(experiment: Experiment[Any]) -> bool:
    return experiment.kind is KIND


def as_edit(experiment: Experiment[Any]) -> Experiment[EditEntry]:
    """For the commands that only an edit has."""
    if not is_edit(experiment):
        raise BadInput(f"{experiment.name} is an assay, and has no edit.")
    return experiment
