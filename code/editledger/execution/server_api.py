"""What differs between kinds of server."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

from editledger.models.tokens import Ids
from editledger.record.files import Json


class ServerApi(Protocol):
    gguf: bool
    probe_stride: int
    """The liveness probe scores one token in this many."""

    def attach(self, adapters: Collection[Path]) -> bool:
        """Make the adapters ready. False if any was ready before, and the server has since lost or moved it."""

    def selector(self, adapter: Path) -> Json:
        """The fields of a request that choose the adapter."""

    def complete(
        self, adapter: Path, prompt: Ids, budget: int, stops: Collection[int], temperature: float, seed: int
    ) -> Ids:
        """New tokens from the whole distribution, with the one that ended them."""

    def log_probs(self, adapter: Path, tokens: Ids, positions: Sequence[int]) -> list[float]:
        """Of the tokens at these positions."""
