"""The user's own command, run for every arm of a shard at once."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from editledger.errors import BadInput, LedgerError, Outage, Unfinished
from editledger.execution import supervisor
from editledger.execution.adapter_cache import AdapterCache
from editledger.execution.imported import all_errors, is_outage, outcome_rows, read_judged, require_same_documents
from editledger.execution.runner import Finished, Shard
from editledger.execution.server import ServerBackend
from editledger.execution.transcripts import transcript_rows
from editledger.execution.trial import Trial
from editledger.formats.tasks import Task
from editledger.record.files import Json, json_lines, sha256, write_atomic
from editledger.record.redaction import scrubbed, without_folders, without_secrets
from editledger.record.values import Proof
from editledger.record.workspace import inside
from editledger.schema.arms import Arm
from editledger.schema.stage import Harness

_LOG_BYTES = 1 << 20
_TRANSCRIPTS = "transcripts.jsonl"
_TOGETHER = 1.0
"""Arms that end within so many seconds are recorded as one event."""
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
    in_place: bool = False
    """`home` is the author's own folder, where a file could change during the run."""

    def prove_live(self) -> Proof | None:
        return self.server.prove_live() if self.server else None

    def run(self, shards: Sequence[Shard]) -> Iterator[Finished]:
        for shard in shards:
            with TemporaryDirectory(prefix="editledger-", ignore_cleanup_errors=True) as scratch:
                folders = {arm: Path(scratch, arm) for arm in shard.arms}
                try:
                    yield from self._run(shard, folders)
                except LedgerError as error:
                    cause = self._scrubbed(str(error), Path(scratch))
                    raise HarnessFailed(type(error)(cause), self._logs(folders)) from None

    def _run(self, shard: Shard, folders: dict[str, Path]) -> Iterator[Finished]:
        """All arms run at once, and the first failure ends them. One that has finished is kept, whatever follows."""
        stop = threading.Event()
        adapters = self.server.adapters(shard.arms) if self.server else []
        for arm in shard.arms:
            self.cache.path(arm)
        rows: list[Json] = []
        running: dict[Future[list[Json]], str] = {}
        with ThreadPoolExecutor(len(folders)) as pool, ExitStack() as ending:
            ending.callback(stop.set)
            while running or not rows:
                # A harness would count a lost adapter's errors as failed tasks.
                with self.server.holding(adapters) if self.server else nullcontext():
                    running = running or {
                        pool.submit(self._arm, shard, arm, folders[arm], stop): arm for arm in folders
                    }
                    wait(running, return_when=FIRST_COMPLETED)
                    wait(running, _TOGETHER)
                    ended = {arm: future for future, arm in running.items() if future.done()}
                running = {future: arm for future, arm in running.items() if arm not in ended}
                sound = [arm for arm, future in ended.items() if not future.exception()]
                if sound:
                    own = [row for arm in sound for row in ended[arm].result()]
                    rows += own
                    require_same_documents(rows)
                    self._require_unchanged()
                    logs = self._logs({arm: folders[arm] for arm in sound})
                    transcripts = {arm: _kept_transcripts(folders[arm]) for arm in sound}
                    yield Finished(replace(shard, arms=sound), own, self._where(), logs, transcripts)
                for future in ended.values():
                    future.result()

    def _arm(self, shard: Shard, arm: str, folder: Path, stop: threading.Event) -> list[Json]:
        """An error on every task is an outage and no finding, so the arm runs again."""
        folder.mkdir()
        for _ in range(2):
            (folder / _TRANSCRIPTS).write_bytes(b"")
            parts = _within_argument_limit(shard.tasks)
            rows = [row for tasks in parts for row in self._call(replace(shard, tasks=tasks), arm, folder, stop)]
            if not all_errors(rows):
                return rows
        if is_outage(rows):
            raise Outage(
                f"The harness reported an error on every task of {arm} in shard {shard.number}, twice. "
                "That is an outage, and no finding. Mend what failed, and run the stage again."
            )
        return rows

    def _call(self, shard: Shard, arm: str, folder: Path, stop: threading.Event) -> list[Json]:
        shutil.rmtree(folder / "out", ignore_errors=True)
        deadline = time.monotonic() + self.harness.timeout
        # Leaving the block closes the supervisor's input, and waits for it to end the command.
        with self._start(self._given(shard, arm, folder), folder / "log") as process:
            while process.poll() is None:
                if stop.wait(0.05) or time.monotonic() > deadline:
                    limit = self.harness.timeout
                    raise Unfinished(f"The harness ran past its {limit:g} seconds in shard {shard.number}.")
        if process.returncode:
            raise Unfinished(f"The harness ended with status {process.returncode} for {arm} in shard {shard.number}.")
        rows = self._rows(shard, arm, folder / "out")
        if self.harness.transcripts and not all_errors(rows):
            self._keep_transcripts(shard, arm, folder)
        return rows

    def _transcript_files(self, out: Path) -> list[Path]:
        pattern = self.harness.transcripts
        return sorted(path for path in out.glob(pattern) if path.is_file()) if pattern else []

    def _keep_transcripts(self, shard: Shard, arm: str, folder: Path) -> None:
        paths = self._transcript_files(folder / "out")
        if not paths:
            raise BadInput(f"The harness left no file that matches {self.harness.transcripts} in {{out}} for {arm}.")
        rows = transcript_rows(
            paths, {task.id for task in shard.tasks}, lambda text: self._private(text, folder.parent)
        )
        with (folder / _TRANSCRIPTS).open("ab") as file:
            file.write(json_lines(rows))

    def _require_unchanged(self) -> None:
        for name, data in self.files.items() if self.in_place else ():
            if not (self.home / name).is_file() or (self.home / name).read_bytes() != data:
                raise Unfinished(f"{name} changed while the harness ran. The same command resumes with the frozen one.")

    def _where(self) -> Json:
        unproven = {"device": "the harness's own", "liveness": "not proven: the harness loads each adapter itself"}
        hashes = {name: sha256(data) for name, data in self.files.items()}
        return (self.server.describe() if self.server else unproven) | {"harness_files": hashes}

    def _given(self, shard: Shard, arm: str, folder: Path) -> dict[str, str]:
        # In numeric order: lm-eval pairs `--samples` with the wrong documents in any other.
        tasks = sorted(shard.tasks, key=lambda task: (len(task.id), task.id))
        (folder / "out").mkdir(parents=True)
        rows = [{key: value for key, value in asdict(task).items() if value not in (None, ())} for task in tasks]
        for row in rows:
            row.pop("known_by", None)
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
        with log.open("ab") as output:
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
        paths = sorted({path for path in out.glob(harness.outcomes) if path.is_file()} - {*self._transcript_files(out)})
        if not paths:
            raise BadInput(f"The harness left no file that matches {harness.outcomes} in {{out}} for {arm}.")
        outcomes = read_judged(paths, self.trial.stage, harness.metric, harness.filter)
        return outcome_rows(outcomes.rows, arm, [task.id for task in shard.tasks], "the ids given to the harness")

    def _logs(self, folders: dict[str, Path]) -> dict[str, str]:
        logs = {}
        for arm, folder in folders.items():
            log = folder / "log"
            if log.exists():
                with log.open("rb") as file:
                    if file.seek(max(0, log.stat().st_size - _LOG_BYTES)):
                        file.readline()  # the cut may fall inside a secret
                    logs[arm] = self._scrubbed(file.read().decode(errors="replace"), folder.parent)
        return logs

    def _scrubbed(self, text: str, scratch: Path) -> str:
        address = self.server.client.address if self.server else None
        return scrubbed(text, address=address, folders=[scratch, self.home, self.cache.checkpoint.folder])

    def _private(self, text: str, scratch: Path) -> str:
        """A transcript keeps the paths and addresses of its task, which a fit needs, and loses this machine's."""
        text = without_secrets(text.replace(self.server.client.address, "<address>") if self.server else text)
        return without_folders(text, [scratch, self.home, self.cache.checkpoint.folder])


def _kept_transcripts(folder: Path) -> list[Json]:
    return [json.loads(line) for line in (folder / _TRANSCRIPTS).read_bytes().splitlines()]


def write_files(home: Path, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        path = inside(home, name)
        write_atomic(path, data)
        path.chmod(0o700)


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
