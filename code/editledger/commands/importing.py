"""import: a stage's outcomes from another harness."""

from editledger.commands.comparing import Files, paths_of
from editledger.errors import BadInput
from editledger.experiments.edit import as_edit
from editledger.experiments.edit.imports import Delivery, import_arm
from editledger.experiments.experiment import working_on
from editledger.experiments.runtime import Runtime
from editledger.experiments.views import view
from editledger.record.view import View
from editledger.record.workspace import Where
from editledger.schema.arms import Arm


def import_outcomes(
    entry: str,
    files: Files,
    *,
    stage: str,
    batch: str,
    arm: str,
    retrospective: bool = False,
    metric: str | None = None,
    filter: str | None = None,
    guardrail: str | None = None,
    device: str | None = None,
    workspace: Where = ".",
) -> View:
    """Record one arm's outcomes. The stage is judged once all its arms are in, from one batch."""
    if not batch.strip():
        raise BadInput("Give the batch a name.")
    delivery = Delivery(paths_of(files), stage, batch, Arm(arm), retrospective, metric, filter, guardrail)
    with working_on(Runtime(workspace, device), entry) as [experiment]:
        import_arm(as_edit(experiment), delivery)
        return view(experiment.record, [])
