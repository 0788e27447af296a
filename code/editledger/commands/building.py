"""build: adapters from what the ledger holds. It runs no entry's code."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from editledger.errors import BadInput
from editledger.experiments.edit import is_edit
from editledger.experiments.edit.adapters import build_of, ensure_build, rebuild
from editledger.experiments.edit.fit import current_fit, ensure_fit
from editledger.experiments.edit.placebos import rebuild_placebos
from editledger.experiments.experiment import Experiment, opened, working_on
from editledger.experiments.runtime import Progress, Runtime
from editledger.record.events import Freeze, Placebos
from editledger.record.files import Json
from editledger.record.log import records
from editledger.record.values import BuiltArm
from editledger.record.workspace import Where


@dataclass(frozen=True)
class Built:
    """One entry's adapters."""

    name: str
    frozen: bool
    """If so, every hash was compared with the freeze's."""
    arms: dict[str, Json]
    """For each arm: its folder, hashes, size, and the checker's line."""


def build(
    entries: str | Sequence[str] = (),
    *,
    out: Where | None = None,
    workspace: Where = ".",
    progress: Progress | None = None,
) -> list[Built]:
    """Build drafts, or rebuild frozen entries and compare their hashes. With no name, every frozen edit."""
    runtime = Runtime(workspace, progress=progress)
    names = entries
    if not entries:
        ledger = records(runtime.workspace, [Freeze])
        names = [name for name, record in ledger.items() if record.damage or record.freeze]
    built = []
    for experiment in opened(runtime, names):
        arms = _build(experiment, Path(out) if out else None)
        if arms or entries:
            built.append(Built(experiment.name, bool(experiment.freeze), {arm: _brief(arms[arm]) for arm in arms}))
    return built


def _build(experiment: Experiment[Any], out: Path | None) -> dict[str, BuiltArm]:
    if not is_edit(experiment):
        return {}
    if experiment.freeze:
        recorded = build_of(experiment)
        rebuild(experiment, recorded, out)
        placebos = experiment.record.last(Placebos)
        if not placebos:
            return recorded.arms
        rebuild_placebos(experiment, placebos, out)
        return recorded.arms | placebos.arms
    with working_on(experiment.runtime, experiment.name) as [draft]:
        draft.require_draft("change")
        if draft.entry.edit.functions and not current_fit(draft):
            raise BadInput(
                f"Building never runs an entry's code. If you trust it, run `editledger fit {draft.name}` first."
            )
        ensure_fit(draft)
        return ensure_build(draft, out).arms


def _brief(figures: BuiltArm) -> Json:
    return {key: value for key, value in figures.items() if key not in ("change", "tensors")}
