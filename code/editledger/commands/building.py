"""build and export: adapters from what the ledger holds. Neither runs an entry's code."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from editledger.adapters.factors import stack
from editledger.adapters.lora import lora_files, write_folder
from editledger.errors import BadInput, suggest
from editledger.experiments.edit import as_edit, is_edit
from editledger.experiments.edit.adapters import build_of, champion, ensure_build, rebuild
from editledger.experiments.edit.fit import current_fit, ensure_fit
from editledger.experiments.edit.placebos import any_adapters, placebo_names, rebuild_placebos
from editledger.experiments.experiment import Experiment, opened, working_on
from editledger.experiments.programme import Programme
from editledger.experiments.runtime import Progress, Runtime
from editledger.record.events import Freeze, Placebos
from editledger.record.files import Json, sha256, sha256_folder, write_atomic
from editledger.record.log import records
from editledger.record.values import BuiltArm
from editledger.record.workspace import Where
from editledger.schema.arms import Arm


@dataclass(frozen=True)
class Built:
    """One entry's adapters."""

    name: str
    frozen: bool
    """If so, every hash was compared with the freeze's."""
    arms: dict[str, Json]
    """For each arm: its folder, hashes, size, and the checker's line."""


@dataclass(frozen=True)
class Exported:
    """An adapter that was handed on."""

    name: str
    path: str
    sha256: str
    champions: list[str]
    """The entries stacked beneath it in the file."""
    doubts: list[str]
    """What undermines it or any of them, such as a withdrawal."""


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


def export(
    entry: str,
    out: Where,
    *,
    format: Literal["peft", "gguf"] = "peft",
    arm: str = "edit",
    alone: bool = False,
    workspace: Where = ".",
) -> Exported:
    """Write a frozen arm as it was measured, on top of its champions; with `alone`, without them."""
    experiment = as_edit(Experiment(Runtime(workspace), entry))
    path = Path(out)
    experiment.require_frozen()
    known = [*build_of(experiment).arms, *placebo_names(experiment.entry)]
    if arm not in known:
        raise BadInput(f"{experiment.name} has no arm {arm!r}. {suggest(arm, known)}")
    if path.exists() and not (format == "peft" and path.is_dir() and not any(path.iterdir())):
        raise BadInput(f"{out} exists already. Name a new {'folder' if format == 'peft' else 'file'}.")
    adapter = stack([{} if alone else champion(experiment), any_adapters(experiment, [Arm(arm)])[arm]])
    if format == "gguf":
        from editledger.adapters.gguf import gguf_bytes

        data = gguf_bytes(adapter, experiment.checkpoint)
        write_atomic(path, data)
        digest = sha256(data)
    else:
        files = lora_files(adapter, experiment.model_name, experiment.checkpoint)
        write_folder(path, files)
        digest = sha256_folder({name: sha256(data) for name, data in files.items()})
    doubts = Programme(experiment.workspace).doubts(experiment.record)
    return Exported(experiment.name, str(out), digest, [] if alone else experiment.champions, doubts)
