"""The bases that a process has opened, and the one that it has loaded."""

from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from editledger.errors import InvalidRun
from editledger.execution.fingerprint import keep_fingerprint
from editledger.models import facts
from editledger.models.checkpoint import Checkpoint
from editledger.models.locate import locate
from editledger.models.task_vector import TaskVector
from editledger.models.tokens import Tokens
from editledger.record.files import Json
from editledger.schema.base import Base

if TYPE_CHECKING:
    from editledger.engine.core import Engine

_DECIDING = "editledger", "transformers"


class BaseCache:
    """Spares a command or a worker from reading or loading a base twice. One is loaded at a time."""

    def __init__(self, root: Path, device: str | None, tell: Callable[[str], None] = lambda _: None) -> None:
        self.root = root
        self.device = device
        self._tell = tell
        self._checkpoints: dict[object, Checkpoint] = {}
        self._vectors: dict[object, TaskVector] = {}
        self._tokens: dict[object, Tokens] = {}
        self._engines: dict[object, Engine] = {}

    def reopen(self) -> None:
        """Look at the disk again. A loaded base is kept for as long as its hashes are the same."""
        self._checkpoints.clear()
        self._vectors.clear()

    def checkpoint(self, base: Base) -> Checkpoint:
        key = base.model, base.revision, base.dtype, base.quantize
        if key not in self._checkpoints:
            self._tell("Reading the base")
            self._checkpoints[key] = locate(base, self.root)
        return self._checkpoints[key]

    def task_vector(self, base: Base, tuned: Base) -> TaskVector:
        pair = self.checkpoint(base), self.checkpoint(tuned)
        if pair not in self._vectors:
            self._vectors[pair] = TaskVector(*pair, tuned)
        return self._vectors[pair]

    def tokens(self, base: Base) -> Tokens:
        checkpoint = self.checkpoint(base)
        key = checkpoint.digest, base.model_dump_json(include={"template", "date", "bos"})
        if key not in self._tokens:
            self._tokens[key] = Tokens(checkpoint, base)
        return self._tokens[key]

    def require_runnable(self, base: Base) -> None:
        """Refuse a base that the engine could not run, without loading it."""
        checkpoint = self.checkpoint(base)

        def check() -> Json:
            from editledger.models.skeleton import require_runnable

            require_runnable(checkpoint)
            return {}

        if (checkpoint.digest, base.dtype) not in self._engines:  # a base that passed once need not import torch again
            facts.remembered(facts.place("runnable", [checkpoint.digest, *map(version, _DECIDING)]), check)

    def engine(self, base: Base) -> "Engine":
        checkpoint = self.checkpoint(base)
        key = checkpoint.digest, base.dtype
        if key not in self._engines:
            self._tell("Loading the base")
            from editledger.engine.start import start_engine

            self._engines.clear()
            self._engines[key] = start_engine(checkpoint, base.dtype, self.device)
            with suppress(InvalidRun):  # an overflow is for the run to report
                keep_fingerprint(self._engines[key], base.dtype)
        engine = self._engines[key]
        engine.tokens = self.tokens(base)
        return engine
