"""What a search varies, and the sampler that proposes the next settings."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from editledger.errors import BadInput
from editledger.experiments.edit.pretest.variants import variant_of
from editledger.recipes.base import Recipe
from editledger.record.files import Json
from editledger.record.values import SearchTrial
from editledger.schema.search import Range

Axes = Mapping[str, list[Any] | Range]

_RANDOM_TRIALS = 8
_DRAWS_PER_TRIAL = 50


def usual_axes(recipe: Recipe, layers: int) -> Axes:
    """The dose from a quarter to twice the draft's, and a source in the upper two thirds of the model."""
    key = next((key for key in ("size", "largest") if getattr(recipe, key)), "gain")
    low, high = sorted(share * (getattr(recipe, key) or 1) for share in (0.25, 2))
    dose = Range(low=low, high=high) if key == "gain" else Range(low=f"{100 * low:f}%", high=f"{100 * high:f}%")
    has_source = "source_layer" in type(recipe).model_fields
    return {key: dose} | ({"source_layer": Range(low=layers // 3, high=layers - 1)} if has_source else {})


class Space:
    """The settings that a search may try."""

    def __init__(self, recipe: Recipe, axes: Axes) -> None:
        self._recipe, self._axes = recipe, axes
        self._first = {key: _ends(axis)[0] for key, axis in axes.items()}
        self.corner = self.variant({})
        """With each varied key at its first value, so that nothing here depends on the draft's own."""
        self.extremes = [self.variant({key: value}) for key, axis in axes.items() for value in _ends(axis)]
        """A variant for each listed value and each end of a range. Making them refuses any that is not valid."""
        self.distributions = {key: self._distribution(key, axis) for key, axis in axes.items()}

    def variant(self, settings: Json) -> Recipe:
        return variant_of(self._recipe, self._first | settings | {"controls": 0}, "search")

    def _distribution(self, key: str, axis: list[Any] | Range) -> BaseDistribution:
        if isinstance(axis, list):
            return CategoricalDistribution(range(len(axis)))
        table, _, inner = key.partition(".")
        low, high = (getattr(self.variant({key: end}), table) for end in _ends(axis))
        if inner:
            low, high = low[inner], high[inner]
        if not (isinstance(low, int | float) and isinstance(high, int | float)):
            raise BadInput(f"`{key}` is no number, so it has no range. List its values, as in {key} = [..., ...].")
        if low > high or (axis.log and low <= 0):
            raise BadInput(f"The range of `{key}` must run from low to high and, with `log`, stay above 0.")
        if isinstance(low, int) and isinstance(high, int):
            return IntDistribution(low, high, log=axis.log)
        return FloatDistribution(low, high, log=axis.log)

    def settings(self, point: Json) -> Json:
        """As an author would write them."""
        settings = {}
        for key, axis in self._axes.items():
            value, distribution = point[key], self.distributions[key]
            if isinstance(axis, list):
                value = axis[value]
            elif isinstance(distribution, FloatDistribution):
                value = min(max(float(f"{value:.3g}"), distribution.low), distribution.high)
                if isinstance(axis.low, str) or isinstance(axis.high, str):
                    value = f"{Decimal(repr(value)).scaleb(2):f}%"
            settings[key] = value
        return settings

    def proposals(self, tried: Sequence[SearchTrial], count: int, seed: int) -> list[Json]:
        """Up to `count` new points. They follow from the trials so far alone, so a resumed search goes the same way."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed + len(tried))
        study = optuna.create_study(directions=["maximize", "minimize"], sampler=sampler)
        for trial in tried:
            values = _objectives(trial, tried)
            study.add_trial(optuna.create_trial(params=trial["point"], distributions=self.distributions, values=values))
        known = [trial["settings"] for trial in tried]
        points: list[Json] = []
        for _ in range(_DRAWS_PER_TRIAL * count):
            point = study.ask(self.distributions).params
            if self.settings(point) in known:
                study.sampler = optuna.samplers.RandomSampler(seed + len(study.trials))
                continue
            known.append(self.settings(point))
            points.append(point)
            if len(points) == count:
                break
        return points


def _ends(axis: list[Any] | Range) -> list[Any]:
    return axis if isinstance(axis, list) else [axis.low, axis.high]


def _objectives(trial: SearchTrial, tried: Sequence[SearchTrial]) -> list[float]:
    """A point that broke a limit still shows where gain is to be had. It counts as at twice its dose."""
    if trial["gain"] is None or trial["dose"] is None:
        return [min(own["gain"] or 0.0 for own in tried), 2 * max(own["dose"] or 0.0 for own in tried)]
    return [trial["gain"], 2 * trial["dose"] if trial["broke"] else trial["dose"]]
