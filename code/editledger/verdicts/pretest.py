"""A pre-test's points to its tables and its label. The worst cell decides, never the pooled mean."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from editledger.record.files import Json
from editledger.schema.entry import Pretest
from editledger.schema.measures import Measure
from editledger.verdicts.stage import Judgement

_RUIN = 5
"""So many times a threshold is damage even if the controls do the same."""
_FEWEST_FLIPS = 3
_FEWEST_IN_BAND = 5


def tabulate(observed: Json) -> list[Json]:
    """One cell for each kind, and for each kind in each depth band and stratum. Empty cells stay."""
    arms = {arm: {name: np.asarray(v) for name, v in columns.items()} for arm, columns in observed["arms"].items()}
    cells = []
    for cell, chosen in _selections(observed):
        points = int(chosen.sum())
        judged = cell["kind"] not in ("all", observed["target"]) and (not cell["band"] or points >= _FEWEST_IN_BAND)
        before = {name: values[chosen] for name, values in arms["reference"].items()}
        figures = {
            arm: _figures(before, {name: values[chosen] for name, values in columns.items()}, observed["groups"])
            for arm, columns in arms.items()
            if points
        }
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


def _figures(before: Json, after: Json, groups: dict[str, list[int]]) -> dict[str, float]:
    figures = {
        "d_logp": (after["logp"] - before["logp"]).mean(),
        "p": np.exp(after["logp"]).mean(),
        "kl": after["kl"].mean(),
        "max_kl": after["kl"].max(),
        "flips": (after["top"] != before["top"]).sum(),
    }
    for column, values in after.items():
        what, _, name = column.partition(".")
        change = values - before[column]
        if what == "group":
            found = {"mass": np.exp(values).mean(), "logp": values.mean(), "d_logp": change.mean()}
            found["top"] = np.isin(after["top"], groups[name]).sum()
        elif what == "margin":
            found = {"margin": values.mean(), "d_margin": change.mean(), "least_margin": values.min()}
            found |= {"least_d_margin": change.min(), "ahead": (values > 0).sum()}
        else:
            continue
        figures |= {f"{name}.{figure}": value for figure, value in found.items()}
    return {name: value.item() for name, value in figures.items()}


def damage(cell: Json, rule: Pretest, arm: str = "edit") -> float:
    """The arm's harm in one cell, beyond its controls', as a multiple of the threshold."""
    if not cell["points"]:
        return 0.0
    controls = [figures for name, figures in cell["arms"].items() if name.startswith("control")]
    own = cell["arms"][arm]
    limits = {"kl": rule.damaging_kl, "flips": max(rule.damaging_flips * cell["points"], _FEWEST_FLIPS)}
    chance = {name: fmean(control[name] for control in controls) if controls else 0 for name in limits}
    return float(max(max(own[name] - chance[name], own[name] / _RUIN) / limit for name, limit in limits.items()))


def judge_pretest(cells: Sequence[Json], rule: Pretest) -> Judgement:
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
