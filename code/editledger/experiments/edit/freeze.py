"""An edit's part in the freeze: check its stages and guardrails, then fit, build and pre-test it."""

from dataclasses import asdict
from datetime import date

from msgspec.structs import replace

from editledger.errors import BadInput, suggest
from editledger.execution.outcomes import behaviours_of
from editledger.experiments.edit import harness_files
from editledger.experiments.edit.adapters import directions_path, ensure_build
from editledger.experiments.edit.breakdowns import columns_to_break_down, labels_of
from editledger.experiments.edit.checkpoints import resolved_checkpoint
from editledger.experiments.edit.fit import ensure_fit
from editledger.experiments.edit.guardrails import as_stage, default_shard_size, draft_guardrails, freeze_guardrails
from editledger.experiments.edit.neighbours import champion_overlap, near_duplicates
from editledger.experiments.edit.plan import require_enough_groups, require_runnable
from editledger.experiments.edit.policy import record_policy, terms_taken
from editledger.experiments.edit.power import guardrail_remark, recorded_noise, stage_power
from editledger.experiments.edit.pretest.run import ensure_pretest
from editledger.experiments.edit.rules import RULES
from editledger.experiments.edit.rules.version2 import PLACEBOS
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.edit.tasks import planned_for
from editledger.experiments.experiment import Experiment
from editledger.experiments.freezing import refuse_keys, require_measure
from editledger.experiments.kind import Resolved
from editledger.formats.functions import load_function
from editledger.formats.tasks import Task, read_tasks, settle
from editledger.recipes.base import Fitted
from editledger.recipes.checkpoint import WholeCheckpoint
from editledger.record.champions import current_generation, promotions
from editledger.record.events import Build, Freeze, PolicyChange, Pretest
from editledger.record.held_out import HELD_OUT_EVENTS, HeldOut
from editledger.record.log import Ledger, records
from editledger.record.promotion import outside_terms
from editledger.record.redaction import announced_secrets
from editledger.record.runs import measures_of
from editledger.record.status import STATUS_EVENTS
from editledger.schema.fields import SHARED_CODE
from editledger.schema.stage import Guardrail, JudgedTasks, Stage, usually_better

_POOL = 960
_CONTROLS = 3


def resolve(experiment: Experiment[EditEntry]) -> Resolved[EditEntry]:
    entry = experiment.entry
    for path in code_paths(experiment):
        refuse_keys(experiment, path)
    for path in entry.material_paths:
        if path.endswith(".py"):
            refuse_keys(experiment, path)
    terms_taken(experiment, record_policy(experiment.workspace))
    remarks: list[str] = []
    if isinstance(entry.edit, Fitted):
        entry.edit.check_files(experiment.material)
        remarks += entry.edit.check(experiment.checkpoint)
    if isinstance(entry.edit, WholeCheckpoint):
        entry = entry.model_copy(update={"edit": resolved_checkpoint(experiment, entry.edit, remarks)})
    stages = [_resolved_stage(experiment, stage, remarks) for stage in entry.stage]
    guardrails = [_resolved_guardrail(experiment, guardrail, stages, remarks) for guardrail in entry.guardrail]
    base = entry.base
    if not base.date and any(tasks[0].kind != "outside" for _, tasks in stages) and experiment.tokens.prints_date:
        base = base.model_copy(update={"date": date.today()})
        remarks.append(f"The chat template prints a date, which is fixed at {base.date}.")
    entry = entry.model_copy(update={"base": base, "stage": [stage for stage, _ in stages], "guardrail": guardrails})

    guarded = [guardrail.name for guardrail, _ in draft_guardrails(experiment, entry)]
    measures = [prediction.measure for prediction in entry.prediction if prediction.measure.startswith("pretest.")]
    for stage, tasks in stages:
        names = RULES[max(RULES)].measure_names(stage, _behaviours(experiment, stage, tasks), guarded)
        values = {labelled for task in tasks for labelled in labels_of(task, stage.by).items()}
        names += [f"by.{column}.{value}.{name}" for column, value in values for name in ("gain", "tasks")]
        measures += [f"{stage.name}.{name}" for name in names]
    return Resolved(entry, [stage.name for stage in entry.stage], measures, list(dict.fromkeys(remarks)))


def code_paths(experiment: Experiment[EditEntry]) -> list[str]:
    entry = experiment.entry
    scorers = [own.scorer_function for own in (*entry.stage, *entry.guardrail) if own.scorer_function]
    own = [function for function in scorers if not function.startswith(SHARED_CODE)]
    return [experiment.code_path(function) for function in (*own, *entry.edit.functions)]


def _judging(settings: JudgedTasks, tasks: list[Task]) -> dict[str, object]:
    metric = settings.metric or ("loss" if tasks[0].kind == "text" else "solved")
    return {"metric": metric, "better": settings.better or usually_better(metric)}


def _resolved_stage(experiment: Experiment[EditEntry], written: Stage, remarks: list[str]) -> tuple[Stage, list[Task]]:
    entry = experiment.entry
    settled = settle(experiment.material(written.tasks), written)
    stage, tasks = settled.settings, settled.tasks
    remarks += [f"{stage.tasks}: {remark}" for remark in settled.remarks]
    defaults = {
        "controls": min(entry.edit.controls, _CONTROLS),
        "shard_size": default_shard_size(tasks),
        "protocol": entry.protocol_of(stage),
    }
    if stage.name == "confirm":
        defaults |= {"limit": min(_POOL, len(tasks)), "placebos": PLACEBOS}
    update = _judging(stage, tasks) | {key: value for key, value in defaults.items() if getattr(stage, key) is None}
    update["by"] = columns_to_break_down([labels_of(task) for task in tasks], stage.by, stage.tasks)
    stage = stage.model_copy(update=update)
    _check(experiment, stage, tasks)
    if stage.name == "confirm":
        require_enough_groups(stage, tasks, stage.alpha)
    return stage, tasks


def _resolved_guardrail(
    experiment: Experiment[EditEntry], written: Guardrail, stages: list[tuple[Stage, list[Task]]], remarks: list[str]
) -> Guardrail:
    if not written.tasks:
        return written.model_copy(update={"metric": "loss", "better": "lower"})
    settled = settle(experiment.material(written.tasks), written)
    tasks = settled.tasks
    guardrail = settled.settings.model_copy(update=_judging(written, tasks))
    remarks += [f"{written.tasks}: {remark}" for remark in settled.remarks]
    remarks += guardrail_remark(guardrail, len(tasks))
    for stage, own in stages:
        if tasks[0].kind == "outside" and not stage.harness and own[0].kind != "outside":
            raise BadInput(
                f"The guardrail {guardrail.name!r} has ids and no prompts, and the {stage.name} has no harness to run "
                "them. Give its tasks prompts or choices."
            )
        _check(experiment, as_stage(guardrail, stage, tasks[0].kind), tasks)
    return guardrail


def _behaviours(experiment: Experiment[EditEntry], stage: Stage, tasks: list[Task]) -> list[str]:
    """Any stage can be imported, and outcomes from outside count their errors."""
    counts = experiment.protocol(stage.protocol).count if tasks[0].kind == "generation" else {}
    return list(dict.fromkeys([*behaviours_of(stage, tasks), *counts, *stage.behaviours, "errors"]))


def _check(experiment: Experiment[EditEntry], stage: Stage, tasks: list[Task]) -> None:
    """What could only fail in the run."""
    if tasks[0].kind != "outside" and not (stage.server or stage.harness):
        experiment.runtime.bases.require_runnable(experiment.base)
    require_runnable(experiment, stage, tasks)
    known = _behaviours(experiment, stage, tasks)
    if tasks[0].kind != "text":
        known.append("solved")
    open_ended = stage.harness or stage.scorer_function or tasks[0].kind == "outside"
    if stage.metric not in known and not open_ended:
        raise BadInput(
            f"The tasks in {stage.tasks} have no metric {stage.metric!r}. {suggest(stage.metric or '', known)}"
        )
    if stage.scorer_function:
        load_function(stage.scorer_function, experiment.code(stage.scorer_function))
    if stage.harness:
        if announced_secrets(" ".join(stage.harness.command)):
            raise BadInput(
                f"The {stage.name}'s harness command holds a key or a password, which the ledger would keep for good. "
                "Let the harness take it from the environment instead."
            )
        for path in harness_files.files_of(experiment.workspace, stage.harness):
            refuse_keys(experiment, path)


def prepare(experiment: Experiment[EditEntry], entry: EditEntry, freeze: Freeze) -> tuple[Freeze, dict[str, str]]:
    files = {path: experiment.digest(path) for path in code_paths(experiment)}
    fit = ensure_fit(experiment)
    if fit:
        files[directions_path(experiment)] = fit.directions
    build = ensure_build(experiment)
    pretest = ensure_pretest(experiment) if entry.pretest or experiment.record.last(Pretest) else None
    for prediction in entry.prediction:
        if prediction.measure.startswith("pretest."):
            require_measure(prediction.measure, measures_of(pretest) if pretest else [])
    guardrails, snapshots = freeze_guardrails(experiment, entry, freeze.parents)
    freeze, scripts = _with_harness_files(experiment, entry, freeze)

    ledger = records(experiment.workspace, (*STATUS_EVENTS, Build))
    policy = record_policy(experiment.workspace)
    noise = recorded_noise(ledger, experiment.checkpoint.digest)
    tasks = {str(stage.name): read_tasks(experiment.material(stage.tasks), stage) for stage in entry.stage}
    freeze = replace(
        freeze,
        outside=[stage.name for stage in entry.stage if not stage.harness and tasks[stage.name][0].kind == "outside"],
        guardrails=guardrails,
        fit=fit.hash if fit else None,
        build=build.hash,
        pretest=pretest.hash if pretest else None,
        near_duplicates=near_duplicates(experiment, build, ledger),
        sketch=build.sketch,
        champion_overlap=champion_overlap(experiment),
        power=[asdict(stage_power(stage, stage.limit or len(tasks[stage.name]), *noise)) for stage in entry.stage],
        terms=terms_taken(experiment, policy),
    )
    remarks = [*freeze.remarks, *_shortage(experiment, entry, freeze, tasks)]
    remarks += _never_champion(experiment, freeze, policy, ledger)
    return replace(freeze, remarks=remarks), files | snapshots | scripts


def _never_champion(
    experiment: Experiment[EditEntry], freeze: Freeze, policy: PolicyChange, ledger: Ledger
) -> list[str]:
    if "confirm" not in freeze.stages:
        return []
    found = [outside_terms(experiment.name, freeze, policy)]
    latest = current_generation(promotions(ledger), freeze.base["sha256"])
    if latest != len(freeze.champions):
        found.append(f"It is on generation {len(freeze.champions)}, and the champion is generation {latest}.")
    return [f"{obstacle} It can be measured, but not promoted." for obstacle in found if obstacle]


def _with_harness_files(
    experiment: Experiment[EditEntry], entry: EditEntry, freeze: Freeze
) -> tuple[Freeze, dict[str, str]]:
    workspace = experiment.workspace
    by_stage: dict[str, dict[str, str]] = {}
    foreign: dict[str, str] = {}
    files: dict[str, str] = {}
    for stage in entry.stage:
        if stage.harness:
            names = harness_files.files_of(workspace, stage.harness)
            kept = {name: workspace.snapshot(experiment.live(name).read_bytes(), name) for name in names}
            by_stage[stage.name] = {name: path for name, (path, _) in kept.items()}
            files |= dict(kept.values())
            foreign |= harness_files.foreign_scripts(workspace, stage.harness)
    return replace(freeze, harness_files=by_stage, foreign_scripts=foreign), files


def _shortage(
    experiment: Experiment[EditEntry], entry: EditEntry, freeze: Freeze, tasks: dict[str, list[Task]]
) -> list[str]:
    """Better said now than after the screen. The pool may yet grow, so it stops nothing."""
    if "confirm" not in tasks or entry.stage_named("confirm").reuse:
        return []
    screen, confirm = entry.stage
    pool = planned_for(confirm, tasks["confirm"])
    held_out = HeldOut(records(experiment.workspace, HELD_OUT_EVENTS))
    spent = held_out.spent_for_draft(
        entry.author, [experiment.name, *freeze.parents], planned_for(screen, tasks["screen"]), pool
    )
    fresh, limit = len(pool) - len(spent), confirm.limit or 1
    if fresh >= limit:
        return []
    named = confirm.set or confirm.tasks
    remark = f"Only {fresh} of the {len(pool)} tasks in {named} are fresh, and the confirmation plans {limit}."
    if 2 * fresh < limit:
        remark += " That is too few: it needs half of them to start."
        remark += " The operator must name a larger set." if confirm.set else " Add tasks to the file before it runs."
    return [remark]
