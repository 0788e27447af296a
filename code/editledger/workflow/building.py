"""build and export: adapters from what the ledger holds. Neither runs an entry's code."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from editledger.adapters.factors import stack
from editledger.adapters.lora import lora_files, write_folder
from editledger.errors import BadInput, suggest
from editledger.record.events import records
from editledger.record.files import Json, sha256, sha256_folder, write_atomic
from editledger.record.workspace import Where
from editledger.schema.recipes import Custom
from editledger.workflow.adapters import adapters, build_of, champion, current_fit, ensure_build, rebuild
from editledger.workflow.bench import Bench, Progress
from editledger.workflow.experiment import Experiment, working_on
from editledger.workflow.fitting import ensure_fit


@dataclass(frozen=True)
class Built:
    name: str
    frozen: bool
    """If so, every hash was compared with the freeze's."""
    arms: dict[str, Json]
    """For each arm: its folder, hashes, size, and the checker's line."""


@dataclass(frozen=True)
class Exported:
    name: str
    path: str
    sha256: str
    champions: list[str]
    """The entries stacked beneath it in the file."""


def build(
    entries: str | Sequence[str] = (),
    *,
    out: Where | None = None,
    workspace: Where = ".",
    progress: Progress | None = None,
) -> list[Built]:
    """Build drafts, or rebuild frozen entries and compare their hashes. With no name, every frozen edit."""
    bench, folder = Bench(workspace, progress=progress), Path(out) if out else None
    ledger = records(bench.workspace, {"freeze"} if not entries else ())
    frozen = [name for name, record in ledger.items() if record.damage or record.last("freeze")]
    built = []
    for name in [entries] if isinstance(entries, str) else entries or frozen:
        experiment = Experiment(bench, name)
        if experiment.entry.assay:
            arms = {}
        elif experiment.freeze:
            rebuild(experiment, event := build_of(experiment), folder)
            arms = event.data["arms"]
        else:
            arms = _build_draft(bench, name, folder)
        shown = {
            arm: {k: v for k, v in figures.items() if k not in ("change", "tensors")} for arm, figures in arms.items()
        }
        if arms or entries:
            built.append(Built(experiment.name, bool(experiment.freeze), shown))
    return built


def _build_draft(bench: Bench, name: str, out: Path | None) -> dict[str, Json]:
    with working_on(bench, name) as [experiment]:
        experiment.require_draft("change")
        if isinstance(experiment.edit, Custom) and not current_fit(experiment):
            raise BadInput(f"Building never runs an entry's code. If you trust it, run `editledger fit {name}` first.")
        ensure_fit(experiment)
        return dict(ensure_build(experiment, out).data["arms"])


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
    experiment, path = Experiment(Bench(workspace), entry), Path(out)
    experiment.require_frozen()
    if experiment.edit and arm not in (known := build_of(experiment).data["arms"]):
        raise BadInput(f"{experiment.name} has no arm {arm!r}. {suggest(arm, known)}")
    if path.exists() and not (format == "peft" and path.is_dir() and not any(path.iterdir())):
        raise BadInput(f"{out} exists already. Name a new {'folder' if format == 'peft' else 'file'}.")
    adapter = stack([{} if alone else champion(experiment), adapters(experiment, [arm])[arm]])
    if format == "gguf":
        from editledger.adapters.gguf import gguf_bytes

        write_atomic(path, data := gguf_bytes(adapter, experiment.checkpoint))
        digest = sha256(data)
    else:
        write_folder(path, files := lora_files(adapter, experiment.model_name, experiment.checkpoint))
        digest = sha256_folder({name: sha256(data) for name, data in files.items()})
    return Exported(experiment.name, str(out), digest, [] if alone else experiment.champions)
