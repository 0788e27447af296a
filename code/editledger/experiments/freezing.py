"""The freeze: resolve an entry, check it, hash all that it rests on, and lock it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from editledger.errors import BadInput, suggest
from editledger.experiments.experiment import Experiment
from editledger.record.environment import environment
from editledger.record.events import Event, Freeze, Pretest, Promotion, Result
from editledger.record.files import json_bytes, sha256_file, write_atomic
from editledger.record.log import records
from editledger.record.policy import POLICY_FILE, policy_record
from editledger.record.predictions import for_one_arm, of_references
from editledger.record.redaction import literal_keys
from editledger.record.runs import measures_of, results
from editledger.record.workspace import BUILD_SCRIPT
from editledger.schema.entry import Prediction


def freeze_draft(experiment: Experiment[Any]) -> None:
    for path in experiment.entry.material_paths:
        experiment.live(path)
    refuse_keys(experiment, experiment.entry_path)
    resolved = experiment.kind.resolve(experiment)
    entry = resolved.entry
    pinned: dict[str, tuple[float, Event]] = {}
    for number, prediction in enumerate(entry.prediction):
        _check_prediction(prediction, resolved.measures)
        if prediction.versus not in (None, "references"):
            pinned[str(number)] = _pinned(experiment, prediction)
    parents = [experiment.other(name) for name in dict.fromkeys([*entry.parents, *experiment.champions])]

    checkpoint = experiment.checkpoint
    base = entry.base.model_copy(update={"model": experiment.model_name, "revision": checkpoint.revision})
    freeze = Freeze(
        entry=entry.model_copy(update={"base": base}).model_dump(mode="json"),
        experiment=experiment.kind.name,
        rules=max(experiment.kind.rule_versions),
        stages=resolved.stages,
        base={"sha256": checkpoint.digest, "tensors": "", "absolute": base.model != entry.base.model},
        materials={},
        parents=[parent.name for parent in parents],
        champions=experiment.champions,
        pinned={number: value for number, (value, _) in pinned.items()},
        environment=environment(),
        remarks=resolved.remarks,
    )
    freeze, files = experiment.kind.prepare(experiment, entry, freeze)
    policy = [POLICY_FILE] if freeze.terms else []
    freeze, snapshots = _with_snapshots(experiment, freeze, [*entry.material_paths, *policy])

    depends = [event for _, event in pinned.values()]
    for parent in parents:
        depends += [event for event in parent.record.events if isinstance(event, Freeze | Promotion | Result)]
    depends += policy_record(experiment.workspace).events[-1:]
    files = _own_files(experiment) | files | snapshots
    with experiment.workspace.lock():
        experiment.workspace.instruct_git()
        experiment.record.append(freeze, files, [*depends, *_latest_freezes(experiment)])


def refuse_keys(experiment: Experiment[Any], relative: str) -> None:
    refuse_keys_in(experiment.live(relative), relative)


def refuse_keys_in(path: Path, relative: str) -> None:
    """A frozen file is shared, and can never be changed."""
    text = path.read_text("utf-8", errors="replace")
    for number, line in enumerate(text.split("\n"), 1):
        if literal_keys(line):
            raise BadInput(
                f"{relative}, line {number}, holds a key or a password, which the ledger would keep for good. "
                "Take it from the environment instead."
            )


def _own_files(experiment: Experiment[Any]) -> dict[str, str]:
    script = f"{experiment.record.folder}/build.sh"
    if not experiment.workspace.path(script).exists():
        write_atomic(experiment.workspace.path(script), BUILD_SCRIPT)
    return {path: experiment.digest(path) for path in (experiment.entry_path, script)}


def _with_snapshots(experiment: Experiment[Any], freeze: Freeze, materials: list[str]) -> tuple[Freeze, dict[str, str]]:
    workspace = experiment.workspace
    for path, digest in experiment.read.items():
        if sha256_file(workspace.path(path)) != digest:
            raise BadInput(f"{path} changed while {experiment.name} was being frozen. Freeze it again.")
    snapshots = {path: workspace.snapshot(workspace.path(path).read_bytes(), path) for path in materials}
    tensors, digest = workspace.snapshot(json_bytes(experiment.checkpoint.hashes), "tensors.json")
    freeze = replace(
        freeze,
        base=freeze.base | {"tensors": tensors},
        materials=freeze.materials | {path: snapshot for path, (snapshot, _) in snapshots.items()},
    )
    return freeze, dict(snapshots.values()) | {tensors: digest}


def _latest_freezes(experiment: Experiment[Any]) -> list[Event]:
    """Naming these is what keeps a frozen entry from quietly vanishing."""
    freezes = [event for record in records(experiment.workspace, [Freeze]).values() for event in record.events]
    named = {digest for event in freezes for digest in event.header.depends}
    return [event for event in freezes if event.hash not in named]


def _check_prediction(prediction: Prediction, known: Collection[str]) -> None:
    measure = for_one_arm(prediction.measure)
    require_measure(measure, known)
    if prediction.versus == "references" and of_references(measure)[0] not in known:
        raise BadInput(f"The references have no measure like {measure}. Name an arm's, as in screen.edit.tokens.")


def require_measure(measure: str, known: Collection[str]) -> None:
    if measure not in known:
        raise BadInput(f"A prediction names {measure!r}, which this entry cannot measure. {suggest(measure, known)}")


def _pinned(experiment: Experiment[Any], prediction: Prediction) -> tuple[float, Event]:
    """The value of the entry that a prediction is relative to, and the event that holds it."""
    versus = prediction.versus or ""
    names = experiment.workspace.names()
    if versus not in names:
        raise BadInput(
            f"A prediction is versus {versus!r}, which is no entry. {suggest(versus, ['references', *names])}"
        )
    other = experiment.other(versus).record
    judged: list[Result | Pretest] = [*results(other).values(), *other.all(Pretest)[-1:]]
    for event in judged:
        found = measures_of(event).get(prediction.measure)
        if found:
            return found.value, event
    raise BadInput(f"A prediction is relative to {prediction.measure} of {versus}, which has not measured it.")
