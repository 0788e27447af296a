"""The user's own command, run for every arm of a shard at once."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from editledger.errors import BadInput, LedgerError, Unfinished
from editledger.execution import supervisor
from editledger.execution.adapter_cache import AdapterCache
from editledger.execution.imported import outcome_rows, require_same_documents
from editledger.execution.runner import Finished, Shard
from editledger.execution.server import ServerBackend
from editledger.execution.trial import Trial
from editledger.formats.outcomes import read_outcomes
from editledger.formats.tasks import Task
from editledger.record.files import Json, json_lines, sha256
from editledger.record.redaction import scrubbed
from editledger.record.values import Proof
from editledger.schema.arms import Arm
from editledger.schema.stage import Harness

_LOG_BYTES = 1 << 20
_IDS_BYTES = 30_000 if sys.platform == "win32" else 100_000
"""The system limits the length of one argument or variable."""


class HarnessFailed(Exception):
    """Carries an error and each arm's log to the process that holds the ledger."""

    def __init__(self, error: LedgerError, logs: dict[str, str]) -> None:
        super().__init__(error, logs)
        self.error, self.logs = error, logs


@dataclass(frozen=True)
class Harnessed:
    """Runs shards through the author's command."""

    harness: Harness
    files: dict[str, bytes]
    """Those of the workspace that the command reads."""
    trial: Trial
    cache: AdapterCache
    server: ServerBackend | None
    home: Path
    """Where the command runs."""

    def prove_live(self) -> Proof | None:
        return self.server.prove_live() if self.server else None

    def run(self, shards: Sequence[Shard]) -> Iterator[Finished]:
        for shard in shards:
            parts = []
            for tasks in _within_argument_limit(shard.tasks):
                with TemporaryDirectory(prefix="editledger-", ignore_cleanup_errors=True) as scratch:
                    parts.append(self._run(replace(shard, tasks=tasks), Path(scratch)))
            rows = [row for part in parts for row in part.rows]
            logs = {arm: "".join(part.logs.get(arm, "") for part in parts)[-_LOG_BYTES:] for arm in shard.arms}
            yield Finished(shard, rows, parts[0].where, logs)

    def _run(self, shard: Shard, scratch: Path) -> Finished:
        folders = {arm: scratch / arm for arm in shard.arms}
        try:
            # A harness would count a lost adapter's errors as failed tasks.
            with self.server.holding(self.server.adapters(shard.arms)) if self.server else nullcontext():
                self._run_arms(shard, folders)
            rows = [row for arm, folder in folders.items() for row in self._rows(shard, arm, folder / "out")]
            require_same_documents(rows)
        except LedgerError as error:
            raise HarnessFailed(type(error)(self._scrubbed(str(error), scratch)), self._logs(folders)) from None
        unproven = {"device": "the harness's own", "liveness": "not proven: the harness loads each adapter itself"}
        where = self.server.describe() if self.server else unproven
        hashes = {name: sha256(data) for name, data in self.files.items()}
        return Finished(shard, rows, where | {"harness_files": hashes}, logs=self._logs(folders))

    def _run_arms(self, shard: Shard, folders: dict[str, Path]) -> None:
        """The arms share one clock, and the first failure ends them all."""
        given = {arm: self._given(shard, arm, folder) for arm, folder in folders.items()}
        with ExitStack() as running:  # leaving it closes each supervisor's input, and waits
            processes = {arm: running.enter_context(self._start(given[arm], folders[arm] / "log")) for arm in given}
            deadline = time.monotonic() + self.harness.timeout
            while True:
                statuses = {arm: process.poll() for arm, process in processes.items()}
                for arm, status in statuses.items():
                    if status:
                        raise Unfinished(f"The harness ended with status {status} for {arm} in shard {shard.number}.")
                if None not in statuses.values():
                    return
                if time.monotonic() > deadline:
                    limit = self.harness.timeout
                    raise Unfinished(f"The harness ran past its {limit:g} seconds in shard {shard.number}.")
                time.sleep(0.05)

    def _given(self, shard: Shard, arm: str, folder: Path) -> dict[str, str]:
        # In numeric order: lm-eval pairs `--samples` with the wrong documents in any other.
        tasks = sorted(shard.tasks, key=lambda task: (len(task.id), task.id))
        (folder / "out").mkdir(parents=True)
        rows = [{key: value for key, value in asdict(task).items() if value not in (None, ())} for task in tasks]
        (folder / "tasks.jsonl").write_bytes(json_lines(row.pop("extra") | row for row in rows))
        given = {
            "ids": ",".join(task.id for task in tasks),
            "tasks": folder / "tasks.jsonl",
            "out": folder / "out",
            "arm": Arm(arm).own_name,
            "adapter": self.cache.path(arm),
            "base": self.cache.checkpoint.folder,
            "model": self.cache.path(arm).name,
            "seed": self.trial.seed(tasks[0], 0, arm),
            "run": secrets.token_hex(8),
        }
        if self.server:
            [adapter] = self.server.adapters([arm])
            selector = json.dumps(self.server.api.selector(adapter))
            given |= {"server": self.server.client.address, "model": adapter.name, "extra_body": selector}
        return {name: str(value) for name, value in given.items()}

    def _start(self, given: dict[str, str], log: Path) -> "subprocess.Popen[bytes]":
        words = [re.sub(r"(?<!\$)\{(\w+)\}", lambda m: given.get(m[1], m[0]), word) for word in self.harness.command]
        with log.open("wb") as output:
            return subprocess.Popen(
                [sys.executable, "-P", supervisor.__file__, *words],
                cwd=self.home,
                env=os.environ | {f"EDITLEDGER_{name.upper()}": value for name, value in given.items()},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def _rows(self, shard: Shard, arm: str, out: Path) -> list[Json]:
        harness = self.harness
        if not (paths := sorted(path for path in out.glob(harness.outcomes) if path.is_file())):
            raise BadInput(f"The harness left no file that matches {harness.outcomes} in {{out}} for {arm}.")
        outcomes = read_outcomes(paths, metric=harness.metric, filter=harness.filter).rows
        return outcome_rows(outcomes, arm, [task.id for task in shard.tasks], "the ids given to the harness")

    def _logs(self, folders: dict[str, Path]) -> dict[str, str]:
        logs = {}
        for arm, folder in folders.items():
            if (log := folder / "log").exists():
                with log.open("rb") as file:
                    if file.seek(max(0, log.stat().st_size - _LOG_BYTES)):
                        file.readline()  # the cut may fall inside a secret
                    logs[arm] = self._scrubbed(file.read().decode(errors="replace"), folder.parent)
        return logs

    def _scrubbed(self, text: str, scratch: Path) -> str:
        address = self.server.client.address if self.server else None
        return scrubbed(text, address=address, folders=[scratch, self.home, self.cache.checkpoint.folder])


def _within_argument_limit(tasks: Sequence[Task]) -> list[list[Task]]:
    """A shard whose ids are too long for one call goes through several."""
    parts: list[list[Task]] = [[]]
    length = 0
    for task in tasks:
        size = len(task.id.encode()) + 1
        if parts[-1] and length + size > _IDS_BYTES:
            parts.append([])
            length = 0
        parts[-1].append(task)
        length += size
    return parts
