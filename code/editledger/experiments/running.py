"""One entry's part in a run: the only way in which a run writes to the record."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Generic

from editledger.errors import CheckFailed, InvalidRun, LedgerError, Outage
from editledger.experiments.experiment import Experiment
from editledger.experiments.kind import E, Plan
from editledger.record.environment import environment
from editledger.record.events import Failure, Freeze, Restart, Selection, Shard, Start, Tuning
from editledger.record.files import Json, json_lines, sha256_json
from editledger.record.held_out import tuned_on
from editledger.record.log import Record, records
from editledger.record.redaction import scrubbed
from editledger.record.runs import Judgement, ending, plan_bytes, plan_of, result_of
from editledger.record.values import Proof
from editledger.schema.arms import Arm


@dataclass(frozen=True, eq=False)
class Running(Generic[E]):
    """A run that has begun."""

    experiment: Experiment[E]
    start: Start

    @property
    def record(self) -> Record:
        return self.experiment.record

    @property
    def ended(self) -> bool:
        return ending(self.record, self.start) is not None

    @property
    def selection(self) -> Selection | None:
        return next(iter(self.record.of_run(Selection, self.start)), None)

    def has_shard(self, number: int) -> bool:
        return any(event.shard == number for event in self.record.of_run(Shard, self.start))

    def arms_done(self, guardrail: str | None = None) -> dict[int, set[Arm]]:
        """By shard, the arms whose outcomes are recorded."""
        done: dict[int, set[Arm]] = {}
        for event in self.record.of_run(Shard, self.start):
            if event.guardrail == guardrail:
                done.setdefault(event.shard, set()).update(event.arms or self.start.arms)
        return done

    def store_rows(self, stem: str, rows: Sequence[Json]) -> tuple[str, str]:
        return self.record.store(f"{self.start.stage}-{stem}", ".jsonl", json_lines(rows))

    def keep_selection(self, selected: list[str], rows: Sequence[Json]) -> Selection:
        path, digest = self.store_rows("sweep", rows)
        return self.record.append(Selection(run=self.start.hash, rows=path, selected=selected), {path: digest})

    def keep_shard(
        self,
        number: int,
        rows: Sequence[Json],
        where: Json,
        *,
        arms: Sequence[Arm] | None = None,
        guardrail: str | None = None,
        probe: Proof | None = None,
        logs: Mapping[str, str] | None = None,
        transcripts: Mapping[str, Sequence[Json]] | None = None,
    ) -> None:
        stem = f"{guardrail}-{number:03d}" if guardrail else f"{number:03d}"
        path, digest = self.store_rows(stem, rows)
        stored_logs = dict(
            self.record.store(f"{self.start.stage}-{stem}-{arm}", ".log", log.encode())
            for arm, log in (logs or {}).items()
        )
        kept = {arm: self.store_rows(f"{stem}-{arm}-transcripts", own) for arm, own in (transcripts or {}).items()}
        shard = Shard(
            run=self.start.hash,
            rows=path,
            shard=number,
            environment=environment(**where),
            arms=list(arms) if arms else None,
            guardrail=guardrail,
            probe=probe,
            logs=list(stored_logs),
            transcripts={arm: file for arm, (file, _) in kept.items()},
        )
        self.record.append(shard, {path: digest} | stored_logs | dict(kept.values()))

    def fail(self, message: str, *, invalid: bool) -> None:
        self.record.append(Failure(run=self.start.hash, message=scrubbed(message), invalid=invalid))

    def finish(self, judgement: Judgement | None = None) -> None:
        """Record the result, judged from the record as `verify` will judge it."""
        judgement = judgement or self.experiment.kind.judge(self.record, self.experiment.entry, self.start)
        if not judgement:
            raise CheckFailed(f"The {self.start.stage} of {self.experiment.name} lacks observations.")
        self.record.append(result_of(self.record, self.start, judgement))


def begin(
    experiment: Experiment[E], stage: str, plan: Plan, *, batch: str, entries: list[str], source: str, replicate: bool
) -> Running[E]:
    """Record a run's plan, before anything is measured."""
    record, workspace = experiment.record, experiment.workspace
    workspace.instruct_git()
    tuned = tuned_on(records(workspace, (Tuning, Freeze)), [experiment.name])
    rows = plan_bytes(replace(task, touched=task in tuned) for task in plan.tasks)
    plan_path, digest = record.store(f"{stage}-plan", ".jsonl", rows)
    files = {plan_path: digest}
    pool = None
    if plan.pool:
        pool, digest = workspace.snapshot(*plan.pool)
        files[pool] = digest
    start = Start(
        stage=stage,
        batch=batch,
        entries=entries,
        source=source,
        replicate=replicate,
        arms=experiment.kind.arms(experiment, stage),
        evaluation_set=sha256_json(sorted((task.id, task.content) for task in plan.tasks))[:16],
        test=plan.test,
        labels=plan.labels,
        plan=plan_path,
        pool=pool,
    )
    return Running(experiment, record.append(start, files))


def plan_again(record: Record, start: Start) -> Plan:
    """An earlier run's plan, for a replicate."""
    pool = (record.file(start, start.pool).read_bytes(), start.pool) if start.pool else None
    return Plan(plan_of(record, start), start.labels, start.test, pool)


def _ends(run: Running[Any], error: Exception) -> bool:
    """An outage after a stop must not throw away outcomes that the author has had time to read."""
    if not isinstance(error, Outage):
        return isinstance(error, InvalidRun)
    restarts = run.record.of_run(Restart, run.start)
    return not any(shard.time < restart.time for shard in run.record.of_run(Shard, run.start) for restart in restarts)


@contextmanager
def failures_recorded(runs: Sequence[Running[Any]]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = str(error) if isinstance(error, LedgerError) else f"{type(error).__name__}: {error}"
        for run in runs:
            if not run.ended:
                with suppress(OSError):  # a full disk must not hide the first error
                    run.fail(message, invalid=_ends(run, error))
        raise
