"""fit, pretest and sweep: work on a draft edit."""

from collections.abc import Sequence
from dataclasses import dataclass

from editledger.errors import BadInput
from editledger.experiments.edit import as_edit
from editledger.experiments.edit.fit import ensure_fit
from editledger.experiments.edit.pretest.run import ensure_pretest, settings_of
from editledger.experiments.edit.pretest.sweep import sweep_draft
from editledger.experiments.experiment import working_on
from editledger.experiments.runtime import Progress, Runtime
from editledger.record.events import Sweep
from editledger.record.files import Json
from editledger.record.runs import measures_of
from editledger.record.workspace import Where
from editledger.schema.measures import Measures


@dataclass(frozen=True)
class Fitted:
    """What a fit left behind."""

    name: str
    directions: str
    """SHA256 of the directions file."""
    matrices: int
    diagnostics: dict[str, float]


def fit(entry: str, *, workspace: Where = ".", device: str | None = None, progress: Progress | None = None) -> Fitted:
    """Fit a draft's directions on its fit split, unless they are up to date."""
    with working_on(Runtime(workspace, device, progress), entry) as [experiment]:
        experiment.require_draft("fit")
        event = ensure_fit(as_edit(experiment))
    if not event:
        raise BadInput(
            f"{experiment.name} takes an edit that was made elsewhere, and needs no fit. Build or freeze it."
        )
    return Fitted(experiment.name, event.directions, event.matrices, event.diagnostics)


@dataclass(frozen=True)
class Pretested:
    """What a pre-test found."""

    name: str
    verdict: str
    """inert, active or damaging."""
    rule: str
    measures: Measures
    cells: list[Json]
    """Worst first."""
    worst: list[Json]


def pretest(
    entry: str, *, workspace: Where = ".", device: str | None = None, progress: Progress | None = None
) -> Pretested:
    """Teacher-force a draft's edit and controls at the check split's decision points."""
    with working_on(Runtime(workspace, device, progress), entry) as [experiment]:
        experiment.require_draft("pre-test")
        settings_of(as_edit(experiment))  # a draft with nothing to pre-test on is refused before its fit
        ensure_fit(experiment)
        event = ensure_pretest(experiment)
    return Pretested(
        experiment.name, event.verdict, event.rule, measures_of(event), event.details["cells"], event.worst
    )


@dataclass(frozen=True)
class Swept:
    """What a sweep found."""

    name: str
    variants: list[Json]
    tried: int
    """In all of the entry's sweeps."""


def sweep(
    entry: str,
    *,
    sizes: Sequence[float | str] = (),
    signs: Sequence[int] = (),
    ranks: Sequence[int] = (),
    layers: Sequence[str] = (),
    workspace: Where = ".",
    device: str | None = None,
    progress: Progress | None = None,
) -> Swept:
    """Pre-test every combination of these, each beside one control. The entry itself is not changed."""
    if set(signs) - {1, -1}:
        raise BadInput("A sign is 1 or -1.")
    with working_on(Runtime(workspace, device, progress), entry) as [experiment]:
        experiment.require_draft("sweep")
        event = sweep_draft(as_edit(experiment), {"layers": layers, "rank": ranks, "sign": signs, "size": sizes})
    tried = sum(len(earlier.variants) for earlier in experiment.record.all(Sweep))
    return Swept(experiment.name, event.variants, tried)
