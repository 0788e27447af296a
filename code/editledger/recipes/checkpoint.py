"""A fine-tuned, merged or pruned model of the base's shape, or a multiple of its difference from the base."""

from typing import Literal

from pydantic import Field

from editledger.recipes.base import Recipe


class WholeCheckpoint(Recipe):
    description = "It is a whole model made elsewhere, and pinned by hash."

    recipe: Literal["checkpoint"]
    checkpoint: str = Field(min_length=1)
    """A hub name or a folder, found as the base is. It is pinned by hash and not copied."""
    revision: str | None = None
    """Pinned at the freeze."""


RECIPE = WholeCheckpoint
