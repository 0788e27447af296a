"""The [search] table: what to vary in [edit], and on which tasks."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from editledger.schema.fields import Material, Settings


class Range(Settings):
    """The values that a numeric key may take. They are whole numbers if the key's are."""

    low: int | float | str
    high: int | float | str
    log: bool = False
    """Draw evenly in the logarithm."""


class SearchSettings(Settings):
    """Only `editledger search` reads it. It changes nothing in a frozen entry's runs."""

    tasks: Material | None = None
    """Development tasks, in the form of the screen's. If left out, the pre-test's or the recipe's own."""
    vary: dict[str, Annotated[list[Any], Field(min_length=1)] | Range] = {}
    """By key of [edit]. If left out, the dose, and `source_layer` where the recipe has one."""
    most_dose: float | None = Field(None, gt=0)
    """The largest mean KL on ordinary text that a recommended point may have."""
    guardrail_tasks: int = Field(40, ge=0)
    """The most tasks of each guardrail that a trial meets."""
    seed: int = Field(0, ge=0, lt=2**31)

    @model_validator(mode="after")
    def _varies_the_edit(self) -> Self:
        fixed = self.vary.keys() & {"recipe", "controls", "control_seed"}
        if fixed:
            raise ValueError(f"`{min(fixed)}` cannot be searched. Remove it from `vary`.")
        return self
