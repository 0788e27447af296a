"""freeze: lock an entry before anything is measured."""

from collections.abc import Sequence

from editledger.experiments.experiment import working_on
from editledger.experiments.freezing import freeze_draft
from editledger.experiments.runtime import Progress, Runtime
from editledger.experiments.views import view
from editledger.record.view import View
from editledger.record.workspace import Where


def freeze(
    entries: str | Sequence[str],
    *,
    workspace: Where = ".",
    device: str | None = None,
    progress: Progress | None = None,
) -> list[View]:
    """Fit, build and pre-test where that is still needed, then lock. Freezing an unchanged entry again does nothing."""
    with working_on(Runtime(workspace, device, progress), entries) as experiments:
        for experiment in experiments:
            if experiment.freeze:
                experiment.require_frozen()
            else:
                experiment.require_draft("freeze")
                freeze_draft(experiment)
        return [view(experiment.record, []) for experiment in experiments]
