"""A pre-test's points to its tables and its label. The worst cell decides, never the pooled mean."""

import json
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from editledger.experiments.edit.schema import PretestSettings
from editledger.record.events import Pretest
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.runs import Judgement
from editledger.schema.arms import Arm
from editledger.schema.measures import Measure

_RUIN = 5
"""So many times a threshold is damage even if the controls do the same."""
_FEWEST_FLIPS = 3
_FEWEST_IN_BAND = 5


def tabulate(observed: Json) -> list[Json]:
    """One cell for each kind, and for each kind in each depth band and stratum. Empty cells stay."""
    arms, cells = observed["arms"], []
    columns = {name: np.array([own[name] for own in arms.values()]) for name in arms["reference"]}
    for cell, chosen in _selections(observed):
        points = int(chosen.sum())
        judged = cell["kind"] not in ("all", observed["target"]) and (not cell["band"] or points >= _FEWEST_IN_BAND)
        figures = {}
        if points:
            after = {name: values.compress(chosen, axis=1) for name, values in columns.items()}
            found = _figures(after, list(arms).index("reference"), observed["groups"])
            figures = {arm: {name: values[i] for name, values in found.items()} for i, arm in enumerate(arms)}
        cells.append({**cell, "points": points, "judged": judged, "arms": figures})
    return cells


def _selections(observed: Json) -> Iterator[tuple[Json, NDArray[np.bool_]]]:
    kinds, depths, strata = (np.asarray(observed["points"][name]) for name in ("kind", "depth", "stratum"))
    edges = [0, *sorted(observed["bands"]), None] if observed["bands"] else []
    for kind in ("all", *observed["kinds"]):
        chosen = kinds != "text" if kind == "all" else kinds == kind
        cell = {"name": kind, "kind": kind, "band": None, "stratum": None}
        yield cell, chosen
        if kind == "text":
            continue
        for low, high in pairwise(edges):
            band = f"{low}+" if high is None else f"{low}-{high - 1}"
            yield (
                cell | {"name": f"{kind}@{band}", "band": band},
                chosen & (depths >= low) & (depths < (high or np.inf)),
            )
        for stratum in observed["strata"]:
            yield cell | {"name": f"{kind}/{stratum}", "stratum": stratum}, chosen & (strata == stratum)


def _figures(after: Json, reference: int, groups: dict[str, list[int]]) -> dict[str, list[float]]:
    """From columns of [arms, points], each figure for each arm."""
    before = {name: values[reference] for name, values in after.items()}
    figures = {
        "d_logp": (after["logp"] - before["logp"]).mean(1),
        "p": np.exp(after["logp"]).mean(1),
        "kl": after["kl"].mean(1),
        "max_kl": after["kl"].max(1),
        "flips": (after["top"] != before["top"]).sum(1),
    }
    for column, values in after.items():
        what, _, name = column.partition(".")
        change = values - before[column]
        if what == "group":
            found = {"mass": np.exp(values).mean(1), "logp": values.mean(1), "d_logp": change.mean(1)}
            found["top"] = np.isin(after["top"], groups[name]).sum(1)
        elif what == "margin":
            found = {"margin": values.mean(1), "d_margin": change.mean(1), "least_margin": values.min(1)}
            found |= {"least_d_margin": change.min(1), "ahead": (values > 0).sum(1)}
        else:
            continue
        figures |= {f"{name}.{figure}": value for figure, value in found.items()}
    return {name: value.tolist() for name, value in figures.items()}


def damage(cell: Json, rule: PretestSettings, arm: str = "edit") -> float:
    """The arm's harm in one cell, beyond its controls', as a multiple of the threshold."""
    if not cell["points"]:
        return 0.0
    controls = [figures for name, figures in cell["arms"].items() if Arm(name).role == "control"]
    own = cell["arms"][arm]
    limits = {"kl": rule.damaging_kl, "flips": max(rule.damaging_flips * cell["points"], _FEWEST_FLIPS)}
    chance = {name: fmean(control[name] for control in controls) if controls else 0 for name in limits}
    return float(max(max(own[name] - chance[name], own[name] / _RUIN) / limit for name, limit in limits.items()))


def judge_pretest(cells: Sequence[Json], rule: PretestSettings) -> Judgement:
    scored: list[Json] = [cell | {"damage": damage(cell, rule)} for cell in cells]
    scored.sort(key=lambda cell: (not (cell["judged"] and cell["points"]), -cell["damage"]))
    filled = [cell for cell in scored if cell["points"]]
    judged = [cell for cell in filled if cell["judged"]]
    if judged and judged[0]["damage"] >= 1:
        label = "damaging"
    else:
        label = "active" if any(cell["arms"]["edit"]["kl"] >= rule.inert_kl for cell in filled) else "inert"
    measures = {
        f"{cell['name']}.{name}": Measure(value)
        for cell in filled
        if not cell["band"]
        for name, value in {"points": cell["points"], **cell["arms"]["edit"]}.items()
    }
    if judged:
        measures["damage"] = Measure(judged[0]["damage"])
        measures["worst_kl"] = Measure(max(cell["arms"]["edit"]["kl"] for cell in judged))
    words = (
        f"Damaging if any kind, band or stratum other than the target has a mean KL {rule.damaging_kl:g} above the "
        f"controls', or {rule.damaging_flips:.0%} more top-1 flips (and at least {_FEWEST_FLIPS}), or {_RUIN} times "
        f"either whatever the controls do. Inert if every mean KL is below {rule.inert_kl:g}."
    )
    return Judgement(label, words, measures, {"cells": scored, "worst_cell": judged[0]["name"] if judged else None})


def judge_recorded(record: Record, event: Pretest) -> Judgement:
    observed = json.loads(record.file(event, event.observed).read_bytes())
    return judge_pretest(tabulate(observed), PretestSettings.model_validate(event.settings))
