"""Recipes: each is a function from a `Study` to a `Fit`. An author's own is written the same way."""

from editledger.recipes.algebra import orthonormal, rescale, top_directions, unit, write
from editledger.recipes.study import Fit, Study, Writer

__all__ = ["Fit", "Study", "Writer", "orthonormal", "rescale", "top_directions", "unit", "write"]
