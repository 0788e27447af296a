"""The author's own function, from a file beside the entry."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from editledger.recipes.base import OnWriters, Source
from editledger.schema.fields import Function, Material

if TYPE_CHECKING:
    from editledger.fitting.study import Fit, Study


class Custom(OnWriters, Source):
    description = "The author's own function fitted its directions."

    recipe: Literal["custom"]
    function: Function = "recipe.py:fit"
    materials: dict[str, Material] = {}
    """Further files that the function reads, frozen with the entry."""
    options: dict[str, Any] = {}

    @property
    def functions(self) -> list[str]:
        return [self.function]

    def fit(self, study: Study) -> Fit:
        from editledger.formats.functions import load_function

        for path in self.materials.values():
            study.file(path)  # read or not, since the function could open it for itself
        fit: Fit = load_function(self.function, study.sources.code(self.function))(study)
        return fit


RECIPE = Custom
