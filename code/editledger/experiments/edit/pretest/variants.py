"""Variants of a draft's recipe, fitted from one capture."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from editledger.adapters.directions import Solution
from editledger.errors import BadInput
from editledger.experiments.edit.corpus import Corpus
from editledger.experiments.edit.fit import run_recipe, study_of
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.experiment import Experiment
from editledger.recipes.base import Fitted, OnWriters, Recipe
from editledger.record.files import Json
from editledger.schema.dose import Dose

RIVALS = {"size": "largest", "largest": "size"}
"""Keys of which a recipe may have only one."""


def variant_of(edit: Recipe, change: Json, verb: str) -> Recipe:
    """With these keys changed. A dot reaches into a table, as in options.strength."""
    fields: dict[str, Any] = edit.model_dump()
    for name, value in change.items():
        key, _, inner = name.partition(".")
        if key not in fields or (inner and not isinstance(fields[key], dict)):
            raise BadInput(f"The recipe {edit.recipe} has no {name} to {verb}.")
        fields[key] = fields[key] | {inner: value} if inner else value
        if key in RIVALS:
            fields[RIVALS[key]] = None
    try:
        return type(edit).model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        what = f"{first['loc'][0]} {first['input']!r}" if first["loc"] else ", ".join(change)
        raise BadInput(f"Cannot {verb} {what}: {first['msg'].removeprefix('Value error, ')}") from None


class Fits:
    """Variants that differ only in dose share a fit, and all fits share one capture."""

    def __init__(
        self, experiment: Experiment[EditEntry], variants: Sequence[Recipe], blocks: Sequence[int] = ()
    ) -> None:
        """What `variants` read at their writers, and the stream at `blocks`, is captured in the first pass."""
        self.corpus = Corpus()
        self.read: set[str] = set()
        self._fitted: dict[str, Solution] = {}
        recipe = experiment.entry.edit
        if isinstance(recipe, Fitted):
            from editledger.fitting.study import writers_of

            placed = [variant for variant in variants if isinstance(variant, OnWriters) and variant.layers]
            also = [writer for variant in placed for writer in writers_of(variant, experiment.checkpoint)]
            study, self.corpus = study_of(experiment, recipe)
            self._study = replace(study, also=also, also_blocks=blocks, shared=True)
            self.read = study.read

    def solution(self, variant: Recipe) -> Solution:
        if not isinstance(variant, Fitted):
            return Solution()
        key = variant.model_dump_json(exclude=set(Dose.model_fields))
        if key not in self._fitted:
            self._fitted[key] = run_recipe(replace(self._study, edit=variant)).solution
        return self._fitted[key]
