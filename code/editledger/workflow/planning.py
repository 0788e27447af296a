"""Before a stage runs: which tasks it takes, and what it could detect."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import PurePosixPath
from statistics import fmean

from editledger.errors import BadInput
from editledger.execution.outcomes import check_prompts, check_tasks
from editledger.formats.families import read_families
from editledger.formats.tasks import Task, read_tasks
from editledger.record.events import Event, Record, records
from editledger.record.files import Json, json_lines, sha256_json
from editledger.record.workspace import Where, Workspace
from editledger.schema.measures import SPLITS
from editledger.schema.stages import Stage
from editledger.verdicts import exposure
from editledger.verdicts.plans import plan_confirmation, plan_screen
from editledger.verdicts.power import ASSUMED_NOISE, Power, stage_power
from editledger.verdicts.runs import frozen_entry, plan_of
from editledger.verdicts.sequential import LOOKS, design
from editledger.verdicts.stage import Planned
from editledger.verdicts.standing import results
from editledger.workflow.experiment import Experiment


@dataclass(frozen=True)
class Plan:
    tasks: list[Planned]
    labels: list[str] = field(default_factory=list)
    test: Json | None = None
    grown: tuple[bytes, str] | None = None
    """The pool as it is now, with its suffix, if it has grown since the freeze."""


def _planned(task: Task) -> Planned:
    return Planned(task.id, task.content, task.group)


def tasks_of(experiment: Experiment, stage: Stage, start: Event) -> dict[str, Task]:
    """By id. The frozen wording of a task wins over the grown pool's."""
    grown = [read_tasks(experiment.workspace.checked(path, start.files[path])) for path in list(start.files)[1:]]
    return {task.id: task for tasks in (*grown, read_tasks(experiment.material(stage.tasks))) for task in tasks}


def plan_stage(batch: Sequence[Experiment], name: str) -> Plan:
    """One plan for all entries of a batch. They split a confirmation's error rate."""
    first = batch[0]
    if first.entry.assay:
        families = read_families(first.material(first.entry.assay.materials))
        plan = [Planned(f"family {f.content}", f.content, shard=SPLITS.index(f.split)) for f in families]
        reused = _exposure(first).spent(first.name, [family for family in plan if family.shard])
        return Plan(plan, ["reused"] if reused else [])
    stage = first.entry.stage_named(name)
    frozen = read_tasks(first.material(stage.tasks))
    if name == "screen":
        return Plan(plan_screen([_planned(task) for task in frozen], stage.shard_size or 1))
    return _plan_confirmation(batch, stage, frozen, _exposure(first))


def _exposure(experiment: Experiment) -> exposure.Exposure:
    return exposure.Exposure(records(experiment.workspace, exposure.KINDS))


def _plan_confirmation(batch: Sequence[Experiment], stage: Stage, frozen: list[Task], seen: exposure.Exposure) -> Plan:
    try:
        added, grown, fault = *_growth(batch[0], stage, frozen), ""
    except BadInput as error:  # a file that is gone or spoilt harms no frozen entry
        added, grown, fault = [], None, f" Only the frozen pool counts, since: {error}"
    pool = list({task.content: _planned(task) for task in (*frozen, *added)}.values())  # a repeat is no new evidence
    spent = {task for experiment in batch for task in seen.spent(experiment.name, pool)}
    fresh, limit = [task for task in pool if stage.reuse or task not in spent], stage.limit or 1
    if 2 * len(fresh) < limit:
        raise BadInput(
            f"Too few fresh tasks remain in {stage.tasks}: {len(fresh)} of {len(pool)}, where the confirmation "
            f"plans {limit} and needs half of that. A task is spent if its text or its id was used before. "
            f"Add tasks to the file, or declare `reuse = true` in a new entry.{fault}"
        )
    tasks = plan_confirmation(fresh, limit, stage.seed, LOOKS, stage.shard_size or 1)
    require_enough_groups(stage, tasks, alpha := stage.alpha / len(batch))
    screened = {task.group for e in batch for task in read_tasks(e.material(e.entry.stage_named("screen").tasks))}
    labels = {
        "reused": any(task in spent for task in tasks),
        "fewer tasks than planned": len(tasks) < limit,
        "pool grown since the freeze": bool(added),
        "shares groups with the screen": any(task.group and task.group in screened for task in tasks),
    }
    test = {"alpha": alpha, "success": design(alpha).success, "futility": design(alpha).futility}
    return Plan(tasks, [label for label, applies in labels.items() if applies], test, grown)


def require_enough_groups(stage: Stage, tasks: Sequence[Planned | Task], alpha: float) -> None:
    groups, needed = len({task.group or task.id for task in tasks}), math.ceil(min(design(alpha).success) ** 2)
    if groups < needed:
        raise BadInput(
            f"The confirmation on {stage.tasks} has {groups} independent groups or tasks, and no edit could pass "
            f"with fewer than {needed}. Give it more, or finer groups."
        )


def _growth(experiment: Experiment, stage: Stage, frozen: list[Task]) -> tuple[list[Task], tuple[bytes, str] | None]:
    """Tasks added to the pool's file since the freeze, and that file."""
    path, known = experiment.workspace.material(stage.tasks), exposure.Tasks(map(_planned, frozen))
    added = [task for task in read_tasks(path) if _planned(task) not in known and task.kind == frozen[0].kind]
    if not added:
        return [], None
    require_runnable(experiment, stage, added)
    return added, (path.read_bytes(), PurePosixPath(stage.tasks).suffix)


def require_runnable(experiment: Experiment, stage: Stage, tasks: list[Task]) -> None:
    """A task that enters a recorded plan can never leave it."""
    check_tasks(stage, tasks)
    if tasks[0].kind != "outside" and not stage.harness:
        check_prompts(stage, tasks, experiment.bench.bases.tokens(experiment.base))


def plan_again(experiment: Experiment, start: Event) -> Plan:
    grown = [
        (experiment.workspace.checked(p, start.files[p]).read_bytes(), PurePosixPath(p).suffix)
        for p in list(start.files)[1:]
    ]
    return Plan(plan_of(experiment.record, start), start.data["labels"], start.data["test"], next(iter(grown), None))


def begin(experiment: Experiment, stage: str, plan: Plan, about: Json) -> Event:
    """Record a run's start. `about` gives its batch, entries, source and whether it is a replicate."""
    tuned = exposure.tuned_on(records(experiment.workspace, {*exposure.TUNING, "freeze"}), [experiment.name])
    rows = json_lines(asdict(replace(task, touched=task in tuned)) for task in plan.tasks)
    files = experiment.record.store(f"{stage}-plan", ".jsonl", rows)
    files |= dict([experiment.workspace.snapshot(*plan.grown)] if plan.grown else [])
    data = {
        "stage": stage,
        **about,
        "arms": experiment.entry.stage_named(stage).arms if experiment.entry.edit else [],
        "evaluation_set": sha256_json(sorted((task.id, task.content) for task in plan.tasks))[:16],
        "test": plan.test,
        "labels": plan.labels,
    }
    return experiment.record.append("start", data, files)


def recorded_noise(ledger: Mapping[str, Record], base: str | None = None) -> tuple[float, str]:
    """The mean noise of the finished stages on a base, and where the figure comes from."""
    seen = [
        noise
        for record in ledger.values()
        if (frozen := record.last("freeze")) and base in (None, frozen.data["base"]["sha256"])
        for event in results(record).values()
        if (noise := event.data["details"].get("noise"))
    ]
    return (
        (fmean(seen), f"recorded in {len(seen)} stage{'s' * (len(seen) > 1)}") if seen else (ASSUMED_NOISE, "assumed")
    )


def power(
    entry: str | None = None,
    *,
    tasks: int | None = None,
    disagreement: float | None = None,
    gain: float | None = None,
    workspace: Where = ".",
) -> list[Power]:
    """What each rule can detect: an entry's own rules, or the default ones.

    `disagreement` is the share of tasks on which identical arms differ, and `gain` a share of the tasks.
    """
    if (
        (tasks is not None and tasks < 1)
        or not 0 <= (disagreement or 0) <= 1
        or not (gain is None or 1e-4 <= gain <= 1)
    ):
        raise BadInput("Give at least one task, and `disagreement` and `gain` as shares of the tasks, such as 0.05.")
    stages = {120: Stage(name="screen", tasks="-"), 960: Stage(name="confirm", tasks="-")}
    sized, ledger, base = [(stage, size) for size, stage in stages.items()], {}, None
    with suppress(*([] if entry else [BadInput])):
        ledger = records(place := Workspace.find(workspace), {"freeze", "result"})
    if entry:
        record = ledger[place.entry_name(entry)]
        if not ((frozen := frozen_entry(record)) and frozen.stage):
            raise BadInput(f"{record.name} is not a frozen edit. Leave the name out to see the default rules.")
        data = record.all("freeze")[0].data
        sized, base = (
            [(stage, at["tasks"]) for stage, at in zip(frozen.stage, data["power"], strict=True)],
            data["base"]["sha256"],
        )
    noise = recorded_noise(ledger, base) if disagreement is None else (disagreement, "given")
    return [stage_power(stage, tasks or size, *noise, gain) for stage, size in sized]
