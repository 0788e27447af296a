"""Everything that is measured is a named measure."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Measure:
    """A value, with its 95% interval where one applies."""

    value: float
    low: float | None = None
    high: float | None = None


Measures = dict[str, Measure]
