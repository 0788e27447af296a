"""The keys of [edit] that the build reads."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from editledger.schema.fields import Fraction, Settings


class Dose(Settings):
    """How much of the recipe's update to apply. The build reads this; the fit does not."""

    rounded: ClassVar[bool] = True
    """Whether the edit is stored in bfloat16, which would leave 0.4% of what it is meant to cancel."""

    size: Fraction | None = None
    """|dW| / |W| over every linear matrix of the decoder's blocks, as 0.0048 or "0.48%"."""
    largest: Fraction | None = None
    """Instead of `size`: the largest |dW| / |W| of one matrix."""
    gain: float = 1.0
    """Multiplies the update; negative ablates. Beside `size` or `largest`, only its sign counts."""
    controls: int = Field(7, ge=0, le=32)
    control_seed: int = Field(0, ge=0)
    """Control k draws from control_seed + 100 * layer + module + 1,000,000 * (k - 1)."""

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.size is not None and self.largest is not None:
            raise ValueError("Give `size` or `largest`, not both.")
        return self
