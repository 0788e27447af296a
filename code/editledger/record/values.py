"""The tables that events hold. They are plain dictionaries, as `--json` shows them."""

from typing import NotRequired, TypedDict


class Amplified(TypedDict):
    by: int
    shift: float
    noise: float


class Movement(TypedDict):
    """How far an arm moves the probe's log-probabilities, and how far repeats differ, in nats."""

    shift: float
    noise: float
    amplified: NotRequired[Amplified]


Proof = dict[str, Movement]
"""Of liveness, by arm."""
