"""freeze: resolve an entry, check it, hash all that it rests on, and lock it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import PurePosixPath

from editledger.adapters.factors import cosine, norm
from editledger.errors import BadInput, LedgerError, suggest
from editledger.formats.families import read_families
from editledger.formats.functions import load_function
from editledger.formats.tasks import Task, read_tasks
from editledger.record.environment import environment
from editledger.record.events import Event, Record, records
from editledger.record.files import Json, json_bytes, sha256_file, write_atomic
from editledger.record.workspace import Where
from editledger.schema.entry import Entry, Prediction
from editledger.schema.measures import assay_names, stage_names
from editledger.schema.recipes import Custom
from editledger.schema.stages import Stage
from editledger.schema.tasks import SCORERS
from editledger.verdicts.power import stage_power
from editledger.verdicts.predictions import of_references
from editledger.verdicts.runs import RULES, measures_of
from editledger.verdicts.standing import results, standing
from editledger.verdicts.view import View, view
from editledger.workflow.adapters import adapters, champion, directions_path, edit_of, ensure_build
from editledger.workflow.authoring import BUILD_SCRIPT
from editledger.workflow.bench import Bench, Progress
from editledger.workflow.experiment import Experiment, working_on
from editledger.workflow.fitting import ensure_fit
from editledger.workflow.planning import recorded_noise, require_enough_groups, require_runnable
from editledger.workflow.pretesting import ensure_pretest

NEAR_DUPLICATE = 0.9
OVERLAP = 0.3
_POOL = 960


def freeze(
    entries: str | Sequence[str],
    *,
    workspace: Where = ".",
    device: str | None = None,
    progress: Progress | None = None,
) -> list[View]:
    """Fit, build and pre-test where that is still needed, then lock. Freezing an unchanged entry again does nothing."""
    with working_on(Bench(workspace, device, progress), entries) as experiments:
        for experiment in experiments:
            if experiment.freeze:
                experiment.require_frozen()
            else:
                experiment.require_draft("freeze")
                _freeze(experiment)
        return [view(experiment.record, []) for experiment in experiments]


def _freeze(experiment: Experiment) -> None:
    workspace, folder = experiment.workspace, experiment.record.folder
    # Cheap checks come first, so that a slip is not found after an hour's fit.
    for path in experiment.entry.materials:
        experiment.live(path)
    tasks: dict[str, list[Task]] = {s.name: read_tasks(experiment.material(s.tasks)) for s in experiment.entry.stage}
    entry = _resolved(experiment, tasks)
    pinned = {
        str(i): found for i, p in enumerate(entry.prediction) if (found := _check_prediction(experiment, entry, p))
    }
    functions = [stage.scorer for stage in entry.stage if stage.scorer not in SCORERS]
    functions += [entry.edit.function] if isinstance(entry.edit, Custom) else []
    own = [f"{folder}/entry.toml", f"{folder}/build.sh", *map(experiment.code_path, functions)]
    if not workspace.path(own[1]).exists():
        write_atomic(workspace.path(own[1]), BUILD_SCRIPT)
    files = {path: experiment.digest(path) for path in own}
    parents = [experiment.other(name) for name in dict.fromkeys([*entry.parents, *experiment.champions])]
    checkpoint = experiment.checkpoint
    base = entry.base.model_copy(update={"model": experiment.model_name, "revision": checkpoint.revision})

    ledger = records(workspace, {"freeze", "build", "result", "start", "promote", "withdraw", "error"})
    steps: dict[str, Event | None] = dict.fromkeys(("fit", "build", "pretest"))
    findings: Json = {"near_duplicates": [], "champion_overlap": None, "power": []}
    if entry.edit:
        if fitted := ensure_fit(experiment):
            files[directions_path(experiment)] = fitted.data["directions"]
        steps |= {"fit": fitted, "build": (built := ensure_build(experiment))}
        if entry.pretest or experiment.record.last("pretest"):
            steps["pretest"] = ensure_pretest(experiment)
        noise = recorded_noise(ledger, checkpoint.digest)
        findings = _neighbours(experiment, built, ledger)
        findings["power"] = [asdict(stage_power(s, s.limit or len(tasks[s.name]), *noise)) for s in entry.stage]
    known = measures_of(steps["pretest"]) if steps["pretest"] else {}
    for prediction in entry.prediction:
        if prediction.measure.startswith("pretest.") and prediction.measure not in known:
            raise _unknown(prediction.measure, list(known))

    for path, digest in experiment.read.items():
        if sha256_file(workspace.path(path)) != digest:
            raise BadInput(f"{path} changed while {experiment.name} was being frozen. Freeze it again.")
    snapshots = {
        p: workspace.snapshot(workspace.path(p).read_bytes(), PurePosixPath(p).suffix) for p in entry.materials
    }
    tensors = workspace.snapshot(json_bytes(checkpoint.hashes), ".json")
    data = {
        "entry": entry.model_copy(update={"base": base}).model_dump(mode="json"),
        "rules": RULES,
        "base": {
            "sha256": checkpoint.digest,
            "tensors": tensors[0],
            "absolute": base.model != entry.base.model,
        },
        "materials": {path: snapshot for path, (snapshot, _) in snapshots.items()},
        "parents": [parent.name for parent in parents],
        "champions": experiment.champions,
        "outside": [s.name for s in entry.stage if not s.harness and tasks[s.name][0].kind == "outside"],
        "pinned": {i: value for i, (value, _) in pinned.items()},
        **{kind: event.hash if event else None for kind, event in steps.items()},
        **findings,
        "environment": environment(),
    }
    depends = [event for _, event in pinned.values()]
    depends += [
        event for parent in parents for event in parent.record.events if event.kind in ("freeze", "promote", "result")
    ]
    with workspace.lock():
        experiment.record.append(
            "freeze",
            data,
            files | dict([*snapshots.values(), tensors]),
            [*depends, *_latest_freezes(experiment)],
        )


def _latest_freezes(experiment: Experiment) -> list[Event]:
    """Naming these is what keeps a frozen entry from quietly vanishing."""
    freezes = [event for record in records(experiment.workspace, {"freeze"}).values() for event in record.events]
    named = {digest for event in freezes for digest in event.depends}
    return [event for event in freezes if event.hash not in named]


def _resolved(experiment: Experiment, by_stage: Mapping[str, list[Task]]) -> Entry:
    """The entry with every default filled in."""
    entry, stages = experiment.entry, []
    if entry.assay:
        read_families(experiment.material(entry.assay.materials))
    for stage in entry.stage:
        tasks = by_stage[stage.name]
        require_runnable(experiment, stage, tasks)
        if stage.name == "confirm":
            require_enough_groups(stage, tasks, stage.alpha)
        if stage.scorer not in SCORERS:
            load_function(stage.scorer, experiment.source(stage.scorer))
        experiment.protocol(entry.protocol_of(stage))
        confirming, built = stage.name == "confirm", experiment.edit.controls
        defaults = {
            "controls": built if confirming else min(built, 3),
            "shard_size": 250 if tasks[0].kind == "choice" else 60,
            "protocol": entry.protocol_of(stage),
            "limit": min(_POOL, len(tasks)) if confirming else None,
        }
        stages.append(stage.model_copy(update={k: v for k, v in defaults.items() if getattr(stage, k) is None}))
    return entry.model_copy(update={"stage": stages})


def _stage_measures(experiment: Experiment, stage: Stage) -> list[str]:
    behaviours = [*stage.behaviours, *experiment.protocol(stage.protocol).count, "margin"]
    return [f"{stage.name}.{name}" for name in stage_names(stage.arms, behaviours)]


def _check_prediction(experiment: Experiment, entry: Entry, prediction: Prediction) -> tuple[float, Event] | None:
    """For one that is relative to another entry: that entry's value, and the event that holds it."""
    known = (
        assay_names() if entry.assay else [name for stage in entry.stage for name in _stage_measures(experiment, stage)]
    )
    measure, versus = prediction.measure, prediction.versus
    if measure not in known and not (entry.edit and measure.startswith("pretest.")):
        raise _unknown(measure, known)
    if versus == "references" and of_references(measure)[0] not in known:
        raise BadInput(f"The references have no measure like {measure}. Name an arm's, as in screen.edit.tokens.")
    if versus in (None, "references"):
        return None
    if versus not in (names := experiment.workspace.names()):
        raise BadInput(
            f"A prediction is versus {versus!r}, which is no entry. {suggest(versus or '', ['references', *names])}"
        )
    other = experiment.other(versus or "")
    for event in (*results(other.record).values(), *other.record.all("pretest")[-1:]):
        if found := measures_of(event).get(measure):
            return found.value, event
    raise BadInput(f"A prediction is relative to {measure} of {other.name}, which has not measured it.")


def _unknown(measure: str, known: list[str]) -> BadInput:
    return BadInput(f"A prediction names {measure!r}, which this entry cannot measure. {suggest(measure, known)}")


def _neighbours(experiment: Experiment, built: Event, ledger: Mapping[str, Record]) -> Json:
    """Earlier edits that this one nearly repeats, and its overlap with the champion."""
    own, near = adapters(experiment, ["edit"])["edit"], []
    for name, record in ledger.items():
        frozen = record.last("freeze")
        if not (frozen and frozen.data["build"] and frozen.data["base"]["sha256"] == experiment.checkpoint.digest):
            continue
        sketch = record.by_hash(frozen.data["build"]).data["sketch"]
        if sum(a * b for a, b in zip(sketch, built.data["sketch"], strict=True)) / 1e6 < NEAR_DUPLICATE - 0.2:
            continue
        try:
            similarity = cosine(own, edit_of(experiment, name))
        except LedgerError:  # another entry's damage is for `verify` to report, and stops nothing here
            continue
        if similarity >= NEAR_DUPLICATE:
            near.append({"entry": name, "cosine": similarity, "verdict": standing(record).verdict})
    beneath = champion(experiment)
    overlap = None
    if (similarity := cosine(own, beneath)) >= OVERLAP:
        overlap = {"cosine": similarity, "dose": 1 + similarity * norm(own) / norm(beneath)}
    return {"near_duplicates": near, "champion_overlap": overlap}
