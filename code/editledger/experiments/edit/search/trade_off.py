"""What a search's trials say: a pure function of their record."""

from collections.abc import Sequence

from editledger.record.values import SearchTrial


def frontier(trials: Sequence[SearchTrial]) -> list[SearchTrial]:
    """Of the trials that gained and broke nothing, those that gained more than any at a lower dose. Lowest first."""
    sound = [trial for trial in trials if not trial["broke"] and (trial["gain"] or 0) > 0]
    found: list[SearchTrial] = []
    for trial in sorted(sound, key=lambda trial: (trial["dose"], -(trial["gain"] or 0))):
        if not found or (trial["gain"] or 0) > (found[-1]["gain"] or 0):
            found.append(trial)
    return found


def recommended(trials: Sequence[SearchTrial]) -> SearchTrial | None:
    """The largest gain within the limits, at the lowest dose that reached it."""
    best = frontier(trials)
    return best[-1] if best else None
