"""What differs between kinds of server."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from editledger.execution.adapter_cache import AdapterCache, Form
from editledger.models.checkpoint import Checkpoint
from editledger.models.tokens import Ids
from editledger.record.files import Json
from editledger.schema.base import Base


@dataclass(frozen=True)
class Launch:
    """What a server must be started for."""

    base: Base
    caches: Sequence[AdapterCache]
    """Each entry's arms."""
    gguf: Path | None
    """The base in llama.cpp's format."""
    longest: int | None
    """The most tokens of a prompt with its reply, where that is known."""
    tools: bool
    """A harness will send chat requests, which may hold tools."""
    cards: int | None
    """If it is not given, as many as the base would take on this machine."""

    @property
    def checkpoint(self) -> Checkpoint:
        return self.caches[0].checkpoint


class ServerApi(Protocol):
    """The requests by which one kind of server loads adapters, generates and scores."""

    form: Form
    """Of the adapters that it loads."""
    probe_stride: int
    """The liveness probe scores one token in this many."""

    def attach(self, adapters: Collection[Path]) -> bool:
        """Make the adapters ready. False if any was ready before, and the server has since lost or moved it."""

    def selector(self, adapter: Path | None) -> Json:
        """The fields of a request that choose the adapter, or the bare base."""

    def complete(
        self, adapter: Path, prompt: Ids, budget: int, stops: Collection[int], temperature: float, seed: int
    ) -> Ids:
        """New tokens from the whole distribution, with the one that ended them."""

    def log_probs(self, adapter: Path | None, tokens: Ids, positions: Sequence[int]) -> list[float]:
        """Of the tokens at these positions."""
