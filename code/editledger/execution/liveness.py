"""The proof that an arm is really applied: it moves log-probabilities by more than repeats differ."""

from editledger.record.values import Movement

PROBE = (
    "The ferry left at seven, and by noon we could see the island. Nobody spoke. "
    "What is nine times six? It is 54.\ndef area(r):\n    return 3.14 * r ** 2"
)
"""Liveness is proven on this, so that no task is touched."""


def threshold(movement: Movement, resolution: float = 0) -> float:
    """The shift, in nats, that a live arm must pass."""
    return max(2 * movement["noise"], resolution)


def headroom(movement: Movement) -> float:
    return movement["shift"] - threshold(movement)
