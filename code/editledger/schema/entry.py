"""What every entry.toml says, whatever its kind of experiment."""

from typing import Literal, Self

from pydantic import Field, StrictFloat, model_validator

from editledger.schema.base import Base
from editledger.schema.fields import Settings


class Prediction(Settings):
    """The range in which a measure is expected to fall."""

    measure: str
    low: StrictFloat | None = None
    high: StrictFloat | None = None
    versus: str | None = None
    """Take the measure relative to "references", or to the same measure of the entry so named."""
    change: Literal["difference", "fraction"] = "difference"
    """With `versus`: a - b, or (a - b) / |b|."""
    falsifier: str | None = None
    """Names what the hypothesis loses if this prediction misses."""
    reason: str | None = None
    """Why this range is expected."""

    @model_validator(mode="after")
    def _has_range(self) -> Self:
        if self.low is None and self.high is None:
            raise ValueError("A prediction needs `low`, `high` or both.")
        if self.low is not None and self.high is not None and self.low > self.high:
            raise ValueError(f"`low` ({self.low}) is above `high` ({self.high}). Swap them.")
        if self.change == "fraction" and not self.versus:
            raise ValueError("A fraction needs `versus`, to say what it is a fraction of.")
        return self


class Entry(Settings):
    """Each kind of experiment adds its own tables."""

    title: str = Field(min_length=1)
    author: str = Field(min_length=1)
    hypothesis: str = Field(min_length=1)
    """Markdown."""
    builds_on: list[str] = []
    replaces: str | None = None
    """A frozen entry that this one is meant to stand in for, and not to stack on."""
    approximations: list[str] = []
    """Where the edit or assay departs from the idea."""
    base: Base
    prediction: list[Prediction] = []

    @property
    def parents(self) -> list[str]:
        """The entries that this one builds on or replaces."""
        return list(dict.fromkeys([*self.builds_on, *filter(None, [self.replaces])]))
