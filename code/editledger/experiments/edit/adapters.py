"""An entry's adapters: built, compared with their recorded hashes, and put in their folders."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from editledger.adapters.build import build, build_imported
from editledger.adapters.checker import check
from editledger.adapters.directions import Solution, read_solution
from editledger.adapters.factors import Adapter, stack
from editledger.adapters.lora import lora_files, read_lora, write_folder
from editledger.adapters.update import Update, all_low_rank, low_rank, sketch
from editledger.adapters.whole_models import WholeModel, build_whole, read_whole
from editledger.errors import BadInput, CheckFailed, some
from editledger.experiments.edit import as_edit
from editledger.experiments.edit.checkpoints import task_vector
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.experiment import Experiment
from editledger.models.architectures import blocks_of
from editledger.models.stored import narrowed
from editledger.recipes.base import Factored, Fitted, Given, Recipe
from editledger.recipes.checkpoint import WholeCheckpoint
from editledger.record.environment import environment
from editledger.record.events import Build
from editledger.record.files import Json, sha256, sha256_folder, sha256_json
from editledger.record.values import BuiltArm, SourceFile
from editledger.record.workspace import inside
from editledger.schema.arms import EDIT, Arm
from editledger.schema.dose import Dose


@dataclass(frozen=True)
class Packed:
    """Adapters as the files of their folders, with what the record says of each."""

    arms: Mapping[str, Update]
    files: dict[str, dict[str, bytes]]
    report: dict[str, BuiltArm]


def directions_path(experiment: Experiment[EditEntry]) -> str:
    return f"{experiment.record.folder}/directions.safetensors"


def arm_folder(name: str, arm: str) -> str:
    if arm == EDIT:
        return f"edits/{name}"
    return f"controls/{name}/{Arm(arm).number if Arm(arm).role == 'control' else arm}"


def build_and_check(
    experiment: Experiment[EditEntry], recipe: Recipe, solution: Solution
) -> tuple[Mapping[str, Update], dict[str, Json]]:
    """The edit and its controls, with the checker's figures. A given update has no directions."""
    checkpoint = experiment.checkpoint
    arms: Mapping[str, Update]
    if isinstance(recipe, WholeCheckpoint):
        arms = build_whole(task_vector(experiment), recipe)
    elif isinstance(recipe, Given):
        arms = build_imported(recipe.update(experiment.workspace, checkpoint), recipe, checkpoint)
    elif isinstance(recipe, Factored):
        arms = build_imported(recipe.update(solution, checkpoint), recipe, checkpoint)
    else:
        arms = build(solution.directions, recipe, checkpoint)
    return arms, checked(experiment, recipe, solution, arms)


def checked(
    experiment: Experiment[EditEntry], recipe: Recipe, solution: Solution, arms: Mapping[str, Update]
) -> dict[str, Json]:
    whole = {arm: own.figures for arm, own in arms.items() if isinstance(own, WholeModel)}
    return whole or check(all_low_rank(arms), solution.directions, recipe, experiment.checkpoint)


def stored_solution(experiment: Experiment[EditEntry]) -> Solution:
    if not isinstance(experiment.entry.edit, Fitted):
        return Solution()
    return read_solution(experiment.workspace.path(directions_path(experiment)))


def pack(experiment: Experiment[EditEntry], arms: Mapping[str, Update], figures: dict[str, Json]) -> Packed:
    files, report = {}, {}
    for arm, update in arms.items():
        if isinstance(update, WholeModel):
            files[arm] = update.files
        else:
            files[arm] = lora_files(update, experiment.model_name, experiment.checkpoint)
        hashes = {name: sha256(data) for name, data in files[arm].items()}
        stored = {
            "folder": arm_folder(experiment.name, arm),
            "files": hashes,
            "sha256": sha256_folder(hashes),
            "tensors": [digest[:8] for digest in _matrix_hashes(update).values()],
        }
        report[arm] = cast(BuiltArm, figures[arm] | stored)
    return Packed(arms, files, report)


def _matrix_hashes(update: Update) -> dict[str, str]:
    if isinstance(update, WholeModel):
        vector = update.vector
        return {path: vector.tuned.hashes[names[0]] for path, names in vector.matrices.items()}
    return {path: sha256(b"".join(side.tobytes() for side in narrowed([f.a, f.b]))) for path, f in update.items()}


def _make(experiment: Experiment[EditEntry]) -> Packed:
    experiment.runtime.tell(f"Building {experiment.name}")
    return pack(experiment, *build_and_check(experiment, experiment.entry.edit, stored_solution(experiment)))


def write(experiment: Experiment[EditEntry], packed: Packed, out: Path | None = None) -> None:
    for arm, files in packed.files.items():
        write_folder(inside(out or experiment.workspace.root, arm_folder(experiment.name, arm)), files)


def sources_of(experiment: Experiment[EditEntry]) -> dict[str, str]:
    """What the build reads beside the base, with its hashes now: files of the workspace, or a checkpoint."""
    recipe = experiment.entry.edit
    if isinstance(recipe, WholeCheckpoint):
        vector = task_vector(experiment)
        return {vector.name: vector.tuned.digest}
    if isinstance(recipe, Given):
        paths = recipe.sources(experiment.workspace)
    else:
        paths = [directions_path(experiment)]
        experiment.read.pop(paths[0], None)  # a fit may have replaced it
    return {path: experiment.digest(path) for path in paths}


def ensure_build(experiment: Experiment[EditEntry], out: Path | None = None) -> Build:
    """Build a draft whose fit is up to date, and record that."""
    sources = sources_of(experiment)
    dose = experiment.entry.edit.model_dump(include=set(Dose.model_fields))
    inputs = sha256_json([sources, dose, experiment.checkpoint.digest, experiment.model_name])
    recorded = experiment.record.last(Build)
    if recorded and recorded.inputs == inputs:
        if out or not on_disk(experiment, recorded.arms):
            rebuild(experiment, recorded, out)
        return recorded
    packed = _make(experiment)
    write(experiment, packed, out)
    edit = packed.arms[EDIT]
    whole = edit.vector if isinstance(edit, WholeModel) else None
    factors = [] if whole else low_rank(edit).values()
    event = Build(
        inputs=inputs,
        sources={} if whole else sources,
        checkpoint=SourceFile(name=whole.name, sha256=whole.tuned.digest) if whole else None,
        paths=list(_matrix_hashes(edit)),
        arms=packed.report,
        spectrum=[[float(f"{value:.5g}") for value in f.singular_values()[:16]] for f in factors],
        sketch=sketch(edit),
        environment=environment(),
    )
    return experiment.record.append(event)


def build_of(experiment: Experiment[EditEntry]) -> Build:
    if not experiment.freeze:
        return ensure_build(experiment)
    return experiment.record.by_hash(Build, experiment.freeze.build or "")


def rebuild(experiment: Experiment[EditEntry], recorded: Build, out: Path | None = None) -> None:
    """Nothing is written unless every byte is as recorded."""
    for path, digest in recorded.sources.items():
        experiment.workspace.checked(path, digest)
    blocks = blocks_of(recorded.paths)
    if blocks and blocks != experiment.checkpoint.architecture.blocks:
        # Format 1 named most multimodal bases' blocks as their text-only class does.
        experiment = copy(experiment)
        experiment.checkpoint = experiment.checkpoint.respelt(blocks)
    packed = _make(experiment)
    require_same(packed, recorded.arms)
    write(experiment, packed, out)


def require_same(packed: Packed, recorded: dict[str, BuiltArm]) -> None:
    for arm, was in recorded.items():
        now = packed.report[arm]
        if now["sha256"] != was["sha256"]:
            update = packed.arms[arm]
            hashes = zip(_matrix_hashes(update), now["tensors"], was["tensors"], strict=False)
            matrices = [path for path, ours, theirs in hashes if ours != theirs]
            files = [name for name, digest in now["files"].items() if digest != was["files"].get(name)]
            if isinstance(update, WholeModel):
                where = f", in {some(matrices)}" if matrices else ""
                raise CheckFailed(
                    f"The checkpoint {update.vector.name} is not the one that was hashed{where}. Restore it."
                )
            raise CheckFailed(
                f"{was['folder']} came out differently from the same inputs, in {some(matrices or files)}."
            )


def on_disk(experiment: Experiment[EditEntry], recorded: dict[str, BuiltArm]) -> bool:
    return not any(
        experiment.workspace.differs(f"{arm_folder(experiment.name, arm)}/{name}", digest)
        for arm, figures in recorded.items()
        for name, digest in figures["files"].items()
    )


def read_arms(experiment: Experiment[EditEntry], wanted: Sequence[str]) -> dict[str, Update]:
    folders = {arm: experiment.workspace.path(arm_folder(experiment.name, arm)) for arm in wanted}
    if isinstance(experiment.entry.edit, WholeCheckpoint):
        return {arm: read_whole(folder, task_vector(experiment)) for arm, folder in folders.items()}
    return {arm: read_lora(folder, experiment.checkpoint) for arm, folder in folders.items()}


def adapters(experiment: Experiment[EditEntry], wanted: Sequence[str]) -> dict[str, Update]:
    """From their folders if those hold the recorded bytes, or else rebuilt."""
    recorded = build_of(experiment)
    if not on_disk(experiment, recorded.arms):
        rebuild(experiment, recorded)
    return read_arms(experiment, wanted)


def edit_of(experiment: Experiment[EditEntry], name: str) -> Update:
    """Another entry's edit, on this entry's base."""
    other = as_edit(experiment.other(name))
    if other.record.frozen.base["sha256"] != experiment.checkpoint.digest:
        raise BadInput(f"{other.name} edits another base than {experiment.name} does.")
    other.checkpoint = experiment.checkpoint
    return adapters(other, [EDIT])[EDIT]


def champion(experiment: Experiment[EditEntry]) -> Adapter:
    return stack(low_rank(edit_of(experiment, name)) for name in experiment.champions)
