"""What a trial needs of the place where its arms run."""

from collections.abc import Sequence
from typing import Protocol

from editledger.models.stored import Array
from editledger.models.tokens import Ids, Request, Tokens
from editledger.record.files import Json
from editledger.record.values import Proof


class Backend(Protocol):
    tokens: Tokens

    def describe(self) -> Json:
        """For the record: the device or server. No address and no key."""

    def prove_live(self) -> Proof:
        """For each arm, how far it moves log-probabilities. Raises InvalidRun if a non-zero one does not."""

    def generate(self, arms: Sequence[str], requests: Sequence[Request], temperature: float) -> list[list[Ids]]:
        """Each request's reply under each arm, with the token that ended it."""

    def score(self, arms: Sequence[str], continued: Sequence[tuple[Ids, int]]) -> list[Array]:
        """For each sequence and start, its tokens' log-probabilities from there on, as [arms, tokens]."""
