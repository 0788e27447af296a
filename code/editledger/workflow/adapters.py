"""An entry's adapters: built, compared with their recorded hashes, and put in their folders."""

from collections.abc import Sequence
from pathlib import Path

from editledger.adapters.build import Arms, build, build_imported
from editledger.adapters.checker import check
from editledger.adapters.directions import Directions, read_directions
from editledger.adapters.factors import Adapter, sketch, stack
from editledger.adapters.lora import CONFIG, WEIGHTS, lora_files, plain_config, read_lora, write_folder
from editledger.errors import BadInput, CheckFailed, some
from editledger.models.stored import narrowed
from editledger.record.environment import environment
from editledger.record.events import Event
from editledger.record.files import Json, sha256, sha256_folder, sha256_json
from editledger.record.workspace import inside
from editledger.schema.entry import materials_of
from editledger.schema.recipes import Custom, Dose, Imported
from editledger.workflow.experiment import Experiment

_DOSE = set(Dose.model_fields)


def directions_path(experiment: Experiment) -> str:
    return f"{experiment.record.folder}/directions.safetensors"


def arm_folder(name: str, arm: str) -> str:
    return f"edits/{name}" if arm == "edit" else f"controls/{name}/{arm.removeprefix('control')}"


def fit_inputs(experiment: Experiment) -> str:
    edit = experiment.edit
    files = [
        *materials_of(edit),
        *([experiment.code_path(edit.function)] if isinstance(edit, Custom) else []),
    ]
    base = [experiment.checkpoint.digest, experiment.entry.base.dtype, experiment.champions]
    return sha256_json([base, edit.model_dump(mode="json", exclude=_DOSE), [experiment.digest(path) for path in files]])


def current_fit(experiment: Experiment) -> Event | None:
    """A draft's latest fit, if nothing that it read has changed."""
    event = experiment.record.last("fit")
    if not event or event.data["inputs"] != fit_inputs(experiment):
        return None
    return None if experiment.workspace.differs(directions_path(experiment), event.data["directions"]) else event


def _sources(experiment: Experiment) -> dict[str, str]:
    """The files that the build reads beside the base, with their hashes now."""
    if not isinstance(edit := experiment.edit, Imported):
        experiment.read.pop(directions_path(experiment), None)
        paths = [directions_path(experiment)]
    elif (folder := experiment.workspace.path(edit.adapter)).is_dir():
        plain_config(folder)
        paths = [f"{edit.adapter.rstrip('/')}/{name}" for name in (CONFIG, WEIGHTS)]
    else:
        raise BadInput(f"There is no adapter folder {edit.adapter} in the workspace. Copy the PEFT folder there.")
    return {path: experiment.digest(path) for path in paths}


def _make(experiment: Experiment) -> tuple[Arms, dict[str, dict[str, bytes]], dict[str, Json]]:
    """The arms, their files, and the checker's report with the files' hashes."""
    edit, checkpoint = experiment.edit, experiment.checkpoint
    experiment.bench.tell(f"Building {experiment.name}")
    directions = Directions()
    if isinstance(edit, Imported):
        arms = build_imported(read_lora(experiment.workspace.path(edit.adapter), checkpoint), edit, checkpoint)
    else:
        directions = read_directions(experiment.workspace.path(directions_path(experiment)))
        arms = build(directions, edit, checkpoint)
    report = check(arms, directions, edit, checkpoint)
    files = {arm: lora_files(adapter, experiment.model_name, checkpoint) for arm, adapter in arms.items()}
    for arm, figures in report.items():
        hashes = {name: sha256(data) for name, data in files[arm].items()}
        figures |= {
            "folder": arm_folder(experiment.name, arm),
            "files": hashes,
            "sha256": sha256_folder(hashes),
        }
        figures["tensors"] = [
            sha256(b"".join(m.tobytes() for m in narrowed([f.a, f.b])))[:8] for f in arms[arm].values()
        ]
    return arms, files, report


def _write(files: dict[str, dict[str, bytes]], experiment: Experiment, out: Path | None) -> None:
    for arm, own in files.items():
        write_folder(inside(out or experiment.workspace.root, arm_folder(experiment.name, arm)), own)


def ensure_build(experiment: Experiment, out: Path | None = None) -> Event:
    """Build a draft whose fit is up to date, and record that."""
    sources, dose = _sources(experiment), experiment.edit.model_dump(include=_DOSE)
    inputs = sha256_json([sources, dose, experiment.checkpoint.digest, experiment.model_name])
    event = experiment.record.last("build")
    if event and event.data["inputs"] == inputs:
        if out or not _on_disk(experiment, event):
            rebuild(experiment, event, out)
        return event
    arms, files, report = _make(experiment)
    _write(files, experiment, out)
    data = {
        "inputs": inputs,
        "sources": sources,
        "paths": list(arms["edit"]),
        "arms": report,
        "spectrum": [[float(f"{value:.5g}") for value in f.singular_values()[:16]] for f in arms["edit"].values()],
        "sketch": sketch(arms["edit"]),
        "environment": environment(),
    }
    return experiment.record.append("build", data)


def build_of(experiment: Experiment) -> Event:
    return experiment.record.by_hash(experiment.freeze.data["build"]) if experiment.freeze else ensure_build(experiment)


def rebuild(experiment: Experiment, recorded: Event, out: Path | None = None) -> Arms:
    """Nothing is written unless every byte is as recorded."""
    for path, digest in recorded.data["sources"].items():
        experiment.workspace.checked(path, digest)
    arms, files, report = _make(experiment)
    for arm, was in recorded.data["arms"].items():
        if (now := report[arm])["sha256"] != was["sha256"]:
            tensors = [p for p, a, b in zip(arms[arm], now["tensors"], was["tensors"], strict=False) if a != b]
            names = [name for name in now["files"] if now["files"][name] != was["files"].get(name)]
            raise CheckFailed(
                f"{was['folder']} came out differently from the same inputs, in {some(tensors or names)}."
            )
    _write(files, experiment, out)
    return arms


def _on_disk(experiment: Experiment, recorded: Event) -> bool:
    return not any(
        experiment.workspace.differs(f"{arm_folder(experiment.name, arm)}/{name}", digest)
        for arm, figures in recorded.data["arms"].items()
        for name, digest in figures["files"].items()
    )


def adapters(experiment: Experiment, wanted: Sequence[str]) -> Arms:
    """From their folders if those hold the recorded bytes, or else rebuilt."""
    if not _on_disk(experiment, recorded := build_of(experiment)):
        rebuild(experiment, recorded)
    return {
        arm: read_lora(experiment.workspace.path(arm_folder(experiment.name, arm)), experiment.checkpoint)
        for arm in wanted
    }


def edit_of(experiment: Experiment, name: str) -> Adapter:
    """Another entry's edit, on this entry's base."""
    other = experiment.other(name)
    if other.freeze and other.freeze.data["base"]["sha256"] != experiment.checkpoint.digest:
        raise BadInput(f"{other.name} edits another base than {experiment.name} does.")
    other.checkpoint = experiment.checkpoint
    return adapters(other, ["edit"])["edit"]


def champion(experiment: Experiment) -> Adapter:
    return stack(edit_of(experiment, name) for name in experiment.champions)
