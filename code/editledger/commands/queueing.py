"""run --queue: take all that is due, and go on until nothing is."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from editledger.commands.promoting import promote
from editledger.commands.running import require_device, run_batch
from editledger.errors import Busy, LedgerError
from editledger.experiments.batches import Batch, stage_due
from editledger.experiments.edit.policy import record_policy
from editledger.experiments.experiment import Experiment, working_on
from editledger.experiments.programme import Programme
from editledger.experiments.runtime import Progress, Runtime
from editledger.experiments.waiting import Waiting, waiting
from editledger.record.events import Start
from editledger.record.log import Ledger
from editledger.record.policy import last_recorded
from editledger.record.runs import open_run
from editledger.record.status import progress as progress_of
from editledger.record.workspace import Where

_POLL_SECONDS = 2
_RETRY_SECONDS = 300
_TRIES = 3
"""Under --watch. An entry that keeps failing is for its author to look at."""


@dataclass(frozen=True)
class Step:
    """One thing that the queue did, or could not do."""

    action: str
    """ran, promoted, failed or skipped."""
    entries: list[str]
    stage: str | None = None
    batch: str | None = None
    verdicts: dict[str, str | None] = field(default_factory=dict)
    reason: str | None = None
    next: str | None = None


def run_queue(
    *,
    workspace: Where = ".",
    device: str | None = None,
    server: str | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> list[Step]:
    """Finish what was begun, run confirmations one by one, then screens in batches. A failure stops nothing else."""
    return list(_Queue(Runtime(workspace, device, progress, server, scheduler, queued=True)).drain())


def watch_queue(
    *,
    workspace: Where = ".",
    device: str | None = None,
    server: str | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Iterator[Step]:
    """As `run_queue`, step by step and for ever, taking entries as they arrive."""
    queue = _Queue(Runtime(workspace, device, progress, server, scheduler, queued=True))
    while True:
        yield from queue.drain()
        queue.runtime.tell("Waiting for entries")
        time.sleep(_POLL_SECONDS)
        queue.runtime.bases.reopen()


class _Queue:
    """It keeps no state but its own failures: what is due is read from the record before every step."""

    def __init__(self, runtime: Runtime) -> None:
        require_device(runtime)
        self.runtime = runtime
        self._alone: set[str] = set()
        """Entries whose batch failed. Each runs by itself, so that one of them cannot hold up the rest."""
        self._failures: Counter[str] = Counter()
        self._failed_at: dict[str, float] = {}
        self._reported: set[str] = set()

    def drain(self) -> Iterator[Step]:
        while True:
            try:
                policy = record_policy(self.runtime.workspace)
            except LedgerError as error:  # frozen entries can run without it, and none is promoted
                policy = replace(last_recorded(self.runtime.workspace), promote=False)
                yield from self._once(Step("failed", [], reason=str(error)))
            programme = Programme.whole(self.runtime.workspace)
            lines = waiting(programme)
            due = [line for line in lines if not line.reason and self._may_try(line.entry)]
            due = [line for line in due if line.stage or policy.promote]
            step = self._first_step(programme.ledger, due, policy.batch)
            if not step:
                break
            yield step
        for line in lines:
            if line.reason:
                yield from self._once(Step("skipped", [line.entry], line.stage, reason=line.reason, next=line.next))
        self._failed_at = {name: at for name, at in self._failed_at.items() if time.monotonic() < at + _RETRY_SECONDS}

    def _once(self, step: Step) -> Iterator[Step]:
        if repr(step) not in self._reported:
            self._reported.add(repr(step))
            yield step

    def _may_try(self, name: str) -> bool:
        return name not in self._failed_at and self._failures[name] < _TRIES

    def _first_step(self, ledger: Ledger, due: list[Waiting], size: int) -> Step | None:
        for number, line in enumerate(due):
            if not line.stage:
                return self._promote(line.entry)
            try:
                with ExitStack() as locks:
                    batch = self._claim(locks, line, due[number + 1 :], size)
                    return self._run(batch, _batch_name(ledger))
            except Busy:
                continue
            except LedgerError as error:
                return self._failed([line.entry], line.stage, error)
        return None

    def _claim(self, locks: ExitStack, first: Waiting, others: list[Waiting], size: int) -> Batch:
        """Lock the entry, and those that can share its references."""
        if first.stage == "confirm":  # each must know which tasks the one before it took, and who is champion
            locks.enter_context(self.runtime.workspace.lock("ledger/.policy", "Another queue is confirming."))
        batch = Batch(str(first.stage), [self._locked(locks, first)], replicate=False)
        if first.entry in self._alone or (first.stage == "confirm" and not first.batch):
            return batch
        for line in others:
            if len(batch.experiments) >= size and not first.batch:
                break
            if (line.stage, line.batch) == (first.stage, first.batch) and line.entry not in self._alone:
                self._add_if_alike(locks, batch, line)
        return batch

    def _add_if_alike(self, locks: ExitStack, batch: Batch, line: Waiting) -> None:
        with ExitStack() as own:
            try:
                experiment = self._locked(own, line)
                if line.batch or batch.admits(experiment):
                    batch.experiments.append(experiment)
                    locks.push(own.pop_all())
            except LedgerError:  # it is reported when its own turn comes
                return

    def _locked(self, locks: ExitStack, line: Waiting) -> Experiment[Any]:
        [experiment] = locks.enter_context(working_on(self.runtime, line.entry))
        start = open_run(experiment.record, str(line.stage))
        if (progress_of(experiment.record).due, start.batch if start else None) != (line.stage, line.batch):
            raise Busy(f"Another process has moved {line.entry} on.")
        stage_due(experiment, line.stage)
        return experiment

    def _run(self, batch: Batch, name: str) -> Step:
        try:
            runs = run_batch(batch, name)
        except Exception as error:  # it is in the record, and no reason to leave the other entries waiting
            return self._failed(batch.names, batch.stage, error)
        verdicts = {run.experiment.name: progress_of(run.record).verdict for run in runs}
        return Step("ran", batch.names, batch.stage, runs[0].start.batch, verdicts)

    def _promote(self, name: str) -> Step:
        try:
            promote(name, workspace=self.runtime.workspace.root)
        except LedgerError as error:
            return self._failed([name], None, error)
        return Step("promoted", [name])

    def _failed(self, names: list[str], stage: str | None, error: Exception) -> Step:
        if len(names) > 1:
            self._alone.update(names)
        else:
            self._failures.update(names)
            self._failed_at[names[0]] = time.monotonic()
        return Step("failed", names, stage, reason=str(error))


def _batch_name(ledger: Ledger) -> str:
    """Numbered, with a few random digits, since another branch or queue may have come to the same number."""
    earlier = {start.batch for record in ledger.values() for start in record.all(Start)}
    return f"b{len(earlier) + 1:03d}-{secrets.token_hex(2)}"
