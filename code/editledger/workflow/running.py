"""run: start or resume the stage that is due, shard by shard, until its rule gives a verdict."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby

from editledger.errors import BadInput, InvalidRun, LedgerError, suggest
from editledger.formats.families import read_families
from editledger.formats.tasks import read_tasks
from editledger.record.environment import environment, without_paths
from editledger.record.events import Event
from editledger.record.files import Json, json_lines, sha256_file
from editledger.record.workspace import Where
from editledger.schema.measures import SPLITS
from editledger.trials.runner import Finished, Shard
from editledger.verdicts.assay import curve, select
from editledger.verdicts.runs import plan_of, run_result
from editledger.verdicts.standing import ending, open_run, results, standing
from editledger.verdicts.view import View, view
from editledger.workflow.bench import Bench, Progress
from editledger.workflow.experiment import Experiment, working_on
from editledger.workflow.planning import Plan, begin, plan_again, plan_stage, tasks_of
from editledger.workflow.venues import Venue, runner_for, source_of


@dataclass(frozen=True)
class Cost:
    """What a run would take. A confirmation may stop sooner."""

    entries: list[str]
    stage: str
    arms: int
    shards: int
    shards_done: int
    rows: int
    most_new_tokens: int
    tasks: list[str]
    """In the order in which they run."""


@dataclass(frozen=True)
class Running:
    experiment: Experiment
    start: Event

    def has(self, shard: int) -> bool:
        return bool(self.experiment.record.last("shard", run=self.start.hash, shard=shard))

    def append(self, kind: str, data: Json, files: dict[str, str] | None = None) -> Event:
        return self.experiment.record.append(kind, {"run": self.start.hash, **data}, files)

    def store(self, kind: str, stem: str, data: Json, rows: list[Json]) -> Event:
        return self.append(
            kind,
            data,
            self.experiment.record.store(f"{self.start.data['stage']}-{stem}", ".jsonl", json_lines(rows)),
        )

    def result(self) -> Json | None:
        return run_result(self.experiment.record, self.experiment.entry, self.start)


def run(
    entries: str | Sequence[str],
    *,
    stage: str | None = None,
    replicate: bool = False,
    workspace: Where = ".",
    device: str | None = None,
    server: str | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> list[View]:
    """Run or resume each entry's next stage. Edits named together share one batch, and so their references."""
    venue = Venue(server, scheduler)
    with working_on(Bench(workspace, device, progress), entries) as experiments:
        for batch, name in _batches(experiments, stage, replicate):
            running = _resume_or_begin(batch, name, replicate, venue)
            with _errors_recorded(running):
                if name == "assay":
                    _run_assay(running[0])
                else:
                    _run_stage(running, venue)
        return [view(experiment.record, []) for experiment in experiments]


def dry_run(
    entries: str | Sequence[str], *, stage: str | None = None, replicate: bool = False, workspace: Where = "."
) -> list[Cost]:
    """What `run` would do. No model is loaded, and nothing is recorded."""
    bench, costs = Bench(workspace), []
    experiments = [
        Experiment(bench, name) for name in dict.fromkeys([entries] if isinstance(entries, str) else entries)
    ]
    for batch, name in _batches(experiments, stage, replicate):
        first = batch[0]
        start = open_run(first.record, name, replicate=replicate)
        tasks = plan_of(first.record, start) if start else _plan(batch, name, replicate).tasks
        arms = rows = tokens = 0
        if first.entry.edit:
            own = first.entry.stage_named(name)
            arms = own.references + sum(1 + (e.entry.stage_named(name).controls or 0) for e in batch)
            rows = arms * len(tasks) * own.samples
            read = read_tasks(first.material(own.tasks))
            budgets = {task.id: task.max_tokens or own.max_tokens for task in read}
            tokens = (
                arms
                * own.samples
                * sum(budgets.get(t.id, own.max_tokens) for t in tasks)
                * (read[0].kind == "generation")
            )
        done = len(first.record.all("shard", run=start.hash)) if start else 0
        shards = len({task.shard for task in tasks})
        costs.append(Cost([e.name for e in batch], name, arms, shards, done, rows, tokens, [task.id for task in tasks]))
    return costs


def stage_due(experiment: Experiment, wanted: str | None, replicate: bool = False) -> str | None:
    """None if every stage that its results allow is finished."""
    experiment.require_frozen()
    names: list[str] = [stage.name for stage in experiment.entry.stage] or ["assay"]
    finished, due = list(results(experiment.record)), standing(experiment.record).due
    if wanted and wanted not in names:
        raise BadInput(f"{experiment.name} has no stage {wanted!r}. {suggest(wanted, names)}")
    if replicate:
        if not finished or (wanted and wanted not in finished):
            raise BadInput(f"{experiment.name} has no finished {wanted or 'stage'} to replicate.")
        return wanted or finished[-1]
    if wanted in finished or (not wanted and not due):
        raise BadInput(
            f"The {wanted or finished[-1]} of {experiment.name} is finished, and cannot be run again "
            "for a better draw. `run --replicate` records a repeat beside it."
        )
    if wanted and wanted != due:
        raise BadInput(f"{experiment.name} has not advanced from its screen, so its {wanted} is not due.")
    return due


def _batches(experiments: list[Experiment], wanted: str | None, replicate: bool) -> list[tuple[list[Experiment], str]]:
    """Assays run alone, an unfinished run goes on with its own batch, and all other edits form one."""
    batches: dict[str, tuple[list[Experiment], str]] = {}
    stopped = any(
        open_run(e.record, s, replicate=replicate) for e in experiments for s in ("screen", "confirm", "assay")
    )
    for experiment in experiments:
        if stopped and not replicate and _finished_with(experiment, experiments):
            continue
        name = stage_due(experiment, wanted, replicate) or ""
        start = open_run(experiment.record, name, replicate=replicate)
        if start and start.data["source"] == "imported":
            raise BadInput(f"The {name} of {experiment.name} is being imported. Import its other arms.")
        key = start.data["batch"] if start else experiment.name if name == "assay" or replicate else ""
        batch, shared = batches.setdefault(key, ([], name))
        if batch and not start:
            _require_alike(batch[0], shared, experiment, name)
        batch.append(experiment)
    return list(batches.values())


def _finished_with(experiment: Experiment, experiments: list[Experiment]) -> bool:
    """It ended its part of a command that was then interrupted, so repeating the command leaves it be."""
    start = experiment.record.last("start", replicate=False)
    if not (start and experiment.record.last("result", run=start.hash)):
        return False
    unfinished = [open_run(other.record, start.data["stage"]) for other in experiments]
    return not standing(experiment.record).due or any(s and s.data["batch"] == start.data["batch"] for s in unfinished)


def _require_alike(first: Experiment, name: str, other: Experiment, other_name: str) -> None:
    def conditions(experiment: Experiment, name: str) -> Json:
        stage = experiment.entry.stage_named(name)
        own = stage.model_dump(exclude={"controls", "behaviours", "advance", "harm"})
        own |= {key: sha256_file(experiment.material(own[key])) for key in ("tasks", "protocol") if own[key]}
        own["scorer"] = experiment.source(stage.scorer) if ":" in stage.scorer else stage.scorer
        base = experiment.require_frozen().data["base"]["sha256"]
        return {
            "base": base,
            "dtype": experiment.entry.base.dtype,
            "champion": experiment.champions,
            "stage": own.pop("name"),
            **own,
        }

    ours, theirs = conditions(first, name), conditions(other, other_name)
    if differing := [key for key in ours if ours[key] != theirs[key]]:
        raise BadInput(
            f"{first.name} and {other.name} differ in their {differing[0]}, so they cannot share a batch. "
            "Run them apart."
        )


def _plan(batch: list[Experiment], name: str, replicate: bool) -> Plan:
    if replicate:
        return plan_again(batch[0], batch[0].record.by_hash(results(batch[0].record)[name].data["run"]))
    return plan_stage(batch, name)


def _resume_or_begin(batch: list[Experiment], name: str, replicate: bool, venue: Venue) -> list[Running]:
    starts = [open_run(experiment.record, name, replicate=replicate) for experiment in batch]
    source = source_of(batch[0], name, venue)
    if not all(starts):
        plan = _plan(batch, name, replicate)
        about = {
            "batch": secrets.token_hex(4),
            "entries": [e.name for e in batch],
            "source": source,
            "replicate": replicate,
        }
        starts = [begin(experiment, name, plan, about) for experiment in batch]
    return [Running(experiment, start) for experiment, start in zip(batch, starts, strict=True) if start]


@contextmanager
def _errors_recorded(running: list[Running]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = without_paths(str(error) if isinstance(error, LedgerError) else f"{type(error).__name__}: {error}")
        for each in running:
            if not ending(each.experiment.record, each.start):
                with suppress(OSError):  # a full disk must not hide the first error
                    each.append("error", {"message": message, "invalid": isinstance(error, InvalidRun)})
        raise


def _run_assay(running: Running) -> None:
    from editledger.assays import npz
    from editledger.engine.start import describe

    experiment, record = running.experiment, running.experiment.record
    if not (assay := experiment.entry.assay):
        return
    families, engine = read_families(experiment.material(assay.materials)), experiment.engine
    dev, test = ([family for family in families if family.split == split] for split in SPLITS)
    experiment.bench.tell(f"Sweeping the blocks of {experiment.name}")
    if not (selection := record.last("selection", run=running.start.hash)):
        rows = npz.sweep(engine, assay, dev)
        selection = running.store("selection", "sweep", {"block": select(curve(rows))}, rows)
    # Only now, with the block on disk, does the model see a test family.
    for shard, split in enumerate((dev, test)):
        if not running.has(shard):
            rows = npz.evaluate(engine, assay, split, selection.data["block"])
            running.store(
                "shard", SPLITS[shard], {"shard": shard, "environment": environment(**describe(engine))}, rows
            )
    running.append("result", running.result() or {})


def _run_stage(running: list[Running], venue: Venue) -> None:
    first = running[0]
    stage, plan = (
        first.experiment.entry.stage_named(first.start.data["stage"]),
        plan_of(first.experiment.record, first.start),
    )
    tasks, bench = tasks_of(first.experiment, stage, first.start), first.experiment.bench
    repeat = len(first.experiment.record.all("result", stage=stage.name))

    def arms_of(each: Running) -> dict[str, str]:
        """From the batch's names for an entry's arms to its own."""
        own = each.experiment.entry.stage_named(stage.name).arms
        return {arm if arm.startswith("reference") else f"{arm}@{each.experiment.name}": arm for arm in own}

    def prove_live(among: list[Running], when: str) -> None:
        if among and (proof := runner.prove_live()) is not None:
            for each in among:
                each.append("probe", {"when": when, "arms": {own: proof[arm] for arm, own in arms_of(each).items()}})

    def keep(done: Finished) -> None:
        for each in running:
            if f"edit@{each.experiment.name}" in done.shard.arms:
                names = arms_of(each)
                rows = [row | {"arm": names[row["arm"]]} for row in done.rows if row["arm"] in names]
                record, stem = each.experiment.record, f"{stage.name}-{done.shard.number:03d}"
                files = record.store(stem, ".jsonl", json_lines(rows))
                for arm in filter(done.logs.get, names):
                    files |= record.store(f"{stem}-{names[arm]}", ".log", done.logs[arm].encode())
                data = {"shard": done.shard.number, "environment": environment(**done.where)}
                proof = {"probe": {own: done.proof[arm] for arm, own in names.items()}} if done.proof else {}
                each.append("shard", data | proof, files)

    with runner_for([each.experiment for each in running], stage, repeat, venue) as runner:
        prove_live(running, "before")
        what, count = f"Running the {stage.name} of {', '.join(each.experiment.name for each in running)}", 0
        for _, look in groupby(plan, key=lambda task: task.look):
            shards = []
            for number, members in groupby(look, key=lambda task: task.shard):
                own = [tasks[task.id] for task in members]
                if arms := list({arm: None for each in running if not each.has(number) for arm in arms_of(each)}):
                    shards.append(Shard(number, own, arms))
                else:
                    count += len(own)
            bench.tell(what, count, len(plan))
            for done in runner.run(shards):
                keep(done)
                bench.tell(what, count := count + len(done.shard.tasks), len(plan))
            ended = [(each, result) for each in running if (result := each.result())]
            prove_live([each for each, _ in ended], "after")
            for each, result in ended:
                each.append("result", result)
            if not (running := [each for each in running if not ending(each.experiment.record, each.start)]):
                break
