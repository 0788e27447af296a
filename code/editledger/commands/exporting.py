"""export: an arm as it was measured, with its model card. It runs no entry's code."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from editledger.adapters.factors import Adapter
from editledger.adapters.lora import lora_files, write_folder
from editledger.adapters.merged import Merged, write_merged, write_whole
from editledger.adapters.update import Update, low_rank, on_top
from editledger.adapters.whole_models import WholeModel
from editledger.errors import BadInput, suggest
from editledger.experiments.edit import as_edit
from editledger.experiments.edit.adapters import build_of, champion, stored_solution
from editledger.experiments.edit.card import model_card
from editledger.experiments.edit.placebos import any_adapters, placebo_names
from editledger.experiments.experiment import Experiment
from editledger.experiments.runtime import Runtime
from editledger.experiments.views import view
from editledger.pages.blocks import Line
from editledger.pages.words import percent
from editledger.recipes.steering import Steering
from editledger.record.files import sha256, sha256_file, sha256_folder, write_atomic
from editledger.record.workspace import Where
from editledger.schema.arms import Arm

_LIBRARIES = {"peft": "peft", "gguf": "gguf", "control-vector": "gguf", "merged": "transformers"}


@dataclass(frozen=True)
class Exported:
    """An adapter or a whole model that was handed on."""

    name: str
    path: str
    sha256: str
    """Of the file, or over the folder's files without the card."""
    champions: list[str]
    """The entries stacked beneath it in the file."""
    doubts: list[str]
    """What undermines it or any of them, such as a withdrawal."""
    card: str
    merged: Merged | None


def export(
    entry: str,
    out: Where,
    *,
    format: Literal["peft", "gguf", "control-vector"] = "peft",
    merged: bool = False,
    arm: str = "edit",
    alone: bool = False,
    workspace: Where = ".",
) -> Exported:
    """Write a frozen arm on top of its champions; with `alone`, without them. `merged` adds it to the base."""
    experiment = as_edit(Experiment(Runtime(workspace), entry))
    experiment.require_frozen()
    known = [*build_of(experiment).arms, *placebo_names(experiment.entry)]
    if arm not in known:
        raise BadInput(f"{experiment.name} has no arm {arm!r}. {suggest(arm, known)}")
    if merged and format != "peft":
        raise BadInput("A merged model is a folder for transformers. Drop --merged, or name a folder.")
    if format == "control-vector" and experiment.champions and not alone:
        raise BadInput(f"A control vector cannot hold the champions beneath {experiment.name}. Add --alone.")
    path = Path(out)
    card = path.with_name(f"{path.name}.md") if format != "peft" else path / "README.md"
    for new in (path, card):
        if new.exists() and not (format == "peft" and new.is_dir() and not any(new.iterdir())):
            raise BadInput(f"{new} exists already. Name a new {'folder' if format == 'peft' else 'file'}.")

    update = on_top({} if alone else champion(experiment), any_adapters(experiment, [Arm(arm)])[arm])
    form = "merged" if merged or (isinstance(update, WholeModel) and format == "peft") else format
    hashes, rounding = _write(experiment, update, form, path)
    told = view(experiment.record, [])
    champions = [] if alone else experiment.champions
    facts = _facts(experiment.champions, alone, rounding)
    if format == "control-vector":
        facts.append(("Measured as", "an adapter, which adds these vectors only approximately"))
    write_atomic(card, model_card(told, arm=arm, library=_LIBRARIES[form], facts=facts, hashes=hashes))
    digest = hashes[path.name] if format != "peft" else sha256_folder(hashes)
    return Exported(experiment.name, str(out), digest, champions, told.doubts, str(card), rounding)


def _write(experiment: Experiment[Any], update: Update, form: str, path: Path) -> tuple[dict[str, str], Merged | None]:
    """Returns each file's hash."""
    if _LIBRARIES[form] == "gguf":
        from editledger.adapters.gguf import gguf_bytes

        adapter = low_rank(update)
        data = gguf_bytes(adapter, experiment.checkpoint) if form == "gguf" else _as_vectors(experiment, adapter)
        write_atomic(path, data)
        return {path.name: sha256(data)}, None
    rounding = None
    with _whole_or_not_at_all(path) as folder:
        if isinstance(update, WholeModel):
            write_whole(update, experiment.base.dtype, folder)
        elif form == "merged":
            rounding = write_merged(experiment.checkpoint, update, experiment.base.dtype, folder)
        else:
            write_folder(folder, lora_files(update, experiment.model_name, experiment.checkpoint))
    return {file.name: sha256_file(file) for file in sorted(path.iterdir())}, rounding


def _as_vectors(experiment: Experiment[Any], adapter: Adapter) -> bytes:
    from editledger.adapters.control_vectors import control_vector_bytes

    recipe = experiment.entry.edit
    if not isinstance(recipe, Steering):
        raise BadInput(f"Only a `steering` edit is a control vector. Export {experiment.name} as peft or gguf.")
    return control_vector_bytes(recipe.vectors(stored_solution(experiment), adapter), experiment.checkpoint)


@contextmanager
def _whole_or_not_at_all(path: Path) -> Iterator[Path]:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", suffix=".partial", dir=path if path.exists() else path.parent) as scratch:
        yield Path(scratch)
        path.mkdir(exist_ok=True)
        for file in Path(scratch).iterdir():
            file.rename(path / file.name)


def _facts(champions: list[str], alone: bool, rounding: Merged | None) -> list[tuple[str, Line]]:
    rows: list[tuple[str, Line]] = []
    if champions:
        rows.append(("Measured on top of, and does not hold" if alone else "Also holds", ", ".join(champions)))
    if rounding:
        rows.append(("Load it in", f"{rounding.dtype}, where {percent(rounding.survives)} of the edit survives"))
        if rounding.dtype != "bfloat16":
            rows.append(("In bfloat16", f"{percent(rounding.survives_in_bfloat16)} of the edit survives"))
    return rows
