"""What one command has in hand."""

from collections.abc import Callable

from editledger.execution.base_cache import BaseCache
from editledger.record.workspace import Where, Workspace

Progress = Callable[[str, int, int], None]
"""Told what is under way, how much is done, and of how much (0 if that is unknown)."""


class Runtime:
    """The workspace, the bases that are open, and what the command was told about machines, which is never recorded."""

    def __init__(
        self,
        workspace: Where,
        device: str | None = None,
        progress: Progress | None = None,
        server: str | None = None,
        scheduler: str | None = None,
        *,
        queued: bool = False,
    ) -> None:
        self.workspace = Workspace.find(workspace)
        self.device = device
        self.server = server
        self.scheduler = scheduler
        self.queued = queued
        """The entries are whichever are due, so the server and the scheduler are for those that can use them."""
        self._progress = progress
        # Not self.tell: in a cycle, a loaded base would outlast its command until Python next collects.
        self.bases = BaseCache(self.workspace.root, device, lambda what: progress(what, 0, 0) if progress else None)

    def tell(self, what: str, done: int = 0, total: int = 0) -> None:
        if self._progress:
            self._progress(what, done, total)
