"""An edit's part in the freeze: check its stages, then fit, build and pre-test it."""

from dataclasses import asdict

from msgspec.structs import replace

from editledger.errors import BadInput
from editledger.experiments.edit.adapters import directions_path, ensure_build
from editledger.experiments.edit.fit import ensure_fit
from editledger.experiments.edit.neighbours import champion_overlap, near_duplicates
from editledger.experiments.edit.plan import require_enough_groups, require_runnable
from editledger.experiments.edit.power import recorded_noise, stage_power
from editledger.experiments.edit.pretest.run import ensure_pretest
from editledger.experiments.edit.rules import RULES
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.experiment import Experiment
from editledger.experiments.freezing import refuse_keys, require_measure
from editledger.experiments.kind import Resolved
from editledger.formats.functions import load_function
from editledger.formats.tasks import Task, read_tasks
from editledger.recipes.base import Fitted
from editledger.record.events import Build, Freeze, Pretest
from editledger.record.log import records
from editledger.record.redaction import announced_secrets
from editledger.record.runs import measures_of
from editledger.record.status import STATUS_EVENTS
from editledger.schema.stage import Stage

_POOL = 960


def resolve(experiment: Experiment[EditEntry]) -> Resolved[EditEntry]:
    entry = experiment.entry
    for path in _code_paths(experiment):
        refuse_keys(experiment, path)
    stages = []
    measures = [prediction.measure for prediction in entry.prediction if prediction.measure.startswith("pretest.")]
    for written in entry.stage:
        tasks = read_tasks(experiment.material(written.tasks))
        stage = _with_defaults(entry, written, tasks)
        _check_stage(experiment, stage, tasks)
        behaviours = [
            *stage.behaviours,
            *experiment.protocol(stage.protocol).count,
            "tokens",
            "closed",
            "correct",
            "cap_hit",
            "errors",
            "margin",
        ]
        measures += [f"{stage.name}.{name}" for name in RULES[max(RULES)].measure_names(stage, behaviours)]
        stages.append(stage)
    remarks: list[str] = []
    if isinstance(entry.edit, Fitted):
        checkpoint = experiment.checkpoint
        _, remarks = checkpoint.writers(entry.edit.layers or range(checkpoint.layers), entry.edit.writers)
    return Resolved(entry.model_copy(update={"stage": stages}), [stage.name for stage in stages], measures, remarks)


def _code_paths(experiment: Experiment[EditEntry]) -> list[str]:
    scorers = [stage.scorer_function for stage in experiment.entry.stage if stage.scorer_function]
    return [experiment.code_path(function) for function in (*scorers, *experiment.entry.edit.functions)]


def _with_defaults(entry: EditEntry, stage: Stage, tasks: list[Task]) -> Stage:
    confirming = stage.name == "confirm"
    defaults = {
        "controls": entry.edit.controls if confirming else min(entry.edit.controls, 3),
        "shard_size": 250 if tasks[0].kind == "choice" else 60,
        "protocol": entry.protocol_of(stage),
        "limit": min(_POOL, len(tasks)) if confirming else None,
    }
    return stage.model_copy(update={key: value for key, value in defaults.items() if getattr(stage, key) is None})


def _check_stage(experiment: Experiment[EditEntry], stage: Stage, tasks: list[Task]) -> None:
    if tasks[0].kind != "outside" and not (stage.server or stage.harness):
        experiment.runtime.bases.require_runnable(experiment.base)
    require_runnable(experiment, stage, tasks)
    if stage.name == "confirm":
        require_enough_groups(stage, tasks, stage.alpha)
    if stage.scorer_function:
        load_function(stage.scorer_function, experiment.code(stage.scorer_function))
    if stage.harness and announced_secrets(" ".join(stage.harness.command)):
        raise BadInput(
            f"The {stage.name}'s harness command holds a key or a password, which the ledger would keep for good. "
            "Let the harness take it from the environment instead."
        )


def prepare(experiment: Experiment[EditEntry], entry: EditEntry, freeze: Freeze) -> tuple[Freeze, dict[str, str]]:
    files = {path: experiment.digest(path) for path in _code_paths(experiment)}
    fit = ensure_fit(experiment)
    if fit:
        files[directions_path(experiment)] = fit.directions
    build = ensure_build(experiment)
    pretest = ensure_pretest(experiment) if entry.pretest or experiment.record.last(Pretest) else None
    for prediction in entry.prediction:
        if prediction.measure.startswith("pretest."):
            require_measure(prediction.measure, measures_of(pretest) if pretest else [])

    ledger = records(experiment.workspace, (*STATUS_EVENTS, Build))
    noise = recorded_noise(ledger, experiment.checkpoint.digest)
    tasks = {stage.name: read_tasks(experiment.material(stage.tasks)) for stage in entry.stage}
    freeze = replace(
        freeze,
        outside=[stage.name for stage in entry.stage if not stage.harness and tasks[stage.name][0].kind == "outside"],
        fit=fit.hash if fit else None,
        build=build.hash,
        pretest=pretest.hash if pretest else None,
        near_duplicates=near_duplicates(experiment, build, ledger),
        champion_overlap=champion_overlap(experiment),
        power=[asdict(stage_power(stage, stage.limit or len(tasks[stage.name]), *noise)) for stage in entry.stage],
    )
    return freeze, files
