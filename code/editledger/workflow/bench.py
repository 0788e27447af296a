"""What one command has in hand: the workspace, and the base that it has opened or loaded."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from editledger.models.checkpoint import Checkpoint
from editledger.models.locate import locate
from editledger.record.workspace import Where, Workspace
from editledger.schema.entry import Base

if TYPE_CHECKING:
    from editledger.engine.core import Engine

Progress = Callable[[str, int, int], None]
"""Told what is under way, how much is done, and of how much (0 if that is unknown)."""


class Bench:
    def __init__(self, workspace: Where, device: str | None = None, progress: Progress | None = None) -> None:
        self.workspace = Workspace.find(workspace)
        self.device = device
        self._progress = progress
        self._checkpoints: dict[Base, Checkpoint] = {}
        self._loaded: tuple[tuple[Path, str], Engine] | None = None

    def tell(self, what: str, done: int = 0, total: int = 0) -> None:
        if self._progress:
            self._progress(what, done, total)

    def checkpoint(self, base: Base) -> Checkpoint:
        if base not in self._checkpoints:
            self.tell("Reading the base")
            self._checkpoints[base] = locate(base, self.workspace.root)
        return self._checkpoints[base]

    def engine(self, checkpoint: Checkpoint, dtype: str) -> "Engine":
        """One base is loaded at a time."""
        if not self._loaded or self._loaded[0] != (checkpoint.folder, dtype):
            self.tell("Loading the base")
            from editledger.engine.start import start_engine

            self._loaded = None
            self._loaded = (checkpoint.folder, dtype), start_engine(checkpoint, dtype, self.device)
        return self._loaded[1]
