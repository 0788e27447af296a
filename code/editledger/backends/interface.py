"""What a trial needs of the place where its arms run."""

from collections.abc import Sequence
from typing import Protocol

from editledger.models.stored import Array
from editledger.models.tokens import Ids, Request, Tokens
from editledger.record.files import Json

PROBE = (
    "The ferry left at seven, and by noon we could see the island. Nobody spoke. "
    "What is nine times six? It is 54.\ndef area(r):\n    return 3.14 * r ** 2"
)
"""Liveness is proven on this, so that no task is touched."""


class Backend(Protocol):
    tokens: Tokens

    def describe(self) -> Json:
        """For the record: the device or server. No address and no key."""

    def prove_live(self) -> Json:
        """For each arm, how far it moves log-probabilities. Raises InvalidRun if a non-zero one does not."""

    def generate(self, arms: Sequence[str], requests: Sequence[Request], temperature: float) -> list[list[Ids]]:
        """Each request's reply under each arm, with the token that ended it."""

    def score(self, arms: Sequence[str], continued: Sequence[tuple[Ids, int]]) -> list[Array]:
        """For each sequence and start, its tokens' log-probabilities from there on, as [arms, tokens]."""
