"""One file for each recipe, and the names with which an author writes one."""

from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING

from editledger.recipes.base import Recipe

if TYPE_CHECKING:
    from editledger.fitting.algebra import orthonormal, rescale, top_directions, unit, write
    from editledger.fitting.study import Fit, Study, Writer

__all__ = ["Fit", "Study", "Writer", "orthonormal", "rescale", "top_directions", "unit", "write"]


def recipe_names() -> list[str]:
    return [module.name.replace("_", "-") for module in iter_modules(__path__) if module.name != "base"]


def recipe_named(name: str) -> type[Recipe]:
    recipe: type[Recipe] = import_module(f"{__name__}.{name.replace('-', '_')}").RECIPE
    return recipe


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = "study" if name in ("Fit", "Study", "Writer") else "algebra"
        return getattr(import_module(f"editledger.fitting.{home}"), name)
