"""The story of the tensors: which changed, by what recipe, and by how much."""

import re
from statistics import median

from editledger.pages import findings
from editledger.pages.blocks import Block, Figure, Fold, Table, Text
from editledger.pages.runs import TITLES
from editledger.pages.words import NONE, count, number, percent, signed
from editledger.recipes import recipe_named
from editledger.record.files import Json
from editledger.record.view import View

_WRITERS = {
    ".experts.down_proj": "experts",
    "o_proj": "attn",
    "attn.c_proj": "attn",
    "down_proj": "mlp",
    "mlp.c_proj": "mlp",
}
_FEWEST_PLOTTED = 4
"""Fewer singular values than this make no curve."""
_NAMES = {"attn": "attention output", "mlp": "MLP output"}


def _place(path: str) -> tuple[int, str]:
    """A matrix's layer, and its writer or else its own name."""
    found = re.search(r"\.(\d+)\.(.+)", path)
    layer, rest = (int(found[1]), found[2]) if found else (0, path)
    return layer, next((kind for end, kind in _WRITERS.items() if rest.endswith(end)), rest.rpartition(".")[2])


def _ranges(layers: set[int]) -> str:
    starts, ends = (sorted(layer for layer in layers if layer + step not in layers) for step in (-1, 1))
    listed = ", ".join(str(a) if a == b else f"{a} to {b}" for a, b in zip(starts, ends, strict=True))
    return f"layer{'s' * (len(layers) > 1)} {listed}"


def which(view: View) -> str:
    if not view.build:
        layers = view.spec["edit"].get("layers")
        return "It has not been built yet." + (f" The draft names layers {layers}." if layers is not None else "")
    edit = view.build["arms"]["edit"]
    said = "No matrix of the blocks."
    if _changed(view.build):
        said = (
            f"{count(edit['changed'], 'matrix', 'matrices')}: the {_parts(_changed(view.build))}. "
            f"The change is {percent(edit['size'])} of the blocks' weights by norm, and at most "
            f"{percent(edit['largest'])} of any one matrix."
        )
    others = [f"the {kind} by {percent(share)}" for kind, share in _others(edit).items()]
    return f"{said} It also changes {_listed(others)}." if others else said


def _changed(build: Json) -> list[tuple[int, str]]:
    """A whole model lists every matrix, changed or not."""
    edit = build["arms"]["edit"]
    return [_place(path) for path, share in zip(build["paths"], edit["change"], strict=True) if share or edit["rank"]]


def _others(edit: Json) -> dict[str, float]:
    return {kind: share for kind, share in edit.get("others", {}).items() if share}


def in_short(view: View) -> str:
    if not view.build:
        return "Nothing yet: the edit has not been built."
    edit = view.build["arms"]["edit"]
    size = f"by {percent(edit['size'])} of the norm of all the layers' weights"
    if edit["rank"]:
        return f"The weights of the {_parts(_changed(view.build))}, {size}."
    recipe = view.spec["edit"]
    as_it_is = recipe.get("gain", 1) == 1 and recipe.get("size") is None and recipe.get("largest") is None
    how = "takes the base's place" if as_it_is else "has its difference from the base rescaled"
    parts = [f"{count(edit['changed'], 'matrix', 'matrices')} ({size})", *(f"the {kind}" for kind in _others(edit))]
    return f"The whole model {recipe.get('checkpoint', '')} {how}. That changes {_listed(parts)}."


def _listed(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if words[1:] else words[0]


def _parts(places: list[tuple[int, str]]) -> str:
    kinds = _listed([_NAMES.get(kind, kind) for kind in sorted({kind for _, kind in places})])
    return f"{kinds} of {_ranges({layer for layer, _ in places})}"


def how(view: View) -> str:
    edit = view.spec["edit"]
    said = recipe_named(edit["recipe"]).description
    if float(edit.get("gain", 1)) < 0:
        said += f" Its gain is {signed(float(edit['gain']))}, so it subtracts."
    if not view.build:
        return said
    arms = view.build["arms"]
    if arms["edit"]["rank"]:
        said += f" The result is a rank-{arms['edit']['rank']} adapter."
    if len(arms) == 1:
        return said
    said += f" Beside it, {count(len(arms) - 1, 'random control')} of the same size"
    said += " was built" if len(arms) == 2 else " were built"
    run = [f"the {TITLES[own['name']].lower()} runs {own['controls']}" for own in view.spec["stage"] if view.freeze]
    return f"{said}, of which {' and '.join(run)}." if run else f"{said}."


def _diagnostics(view: View, values: dict[str, float]) -> list[Block]:
    if values.get("check_contrasts") == 0:
        pairs = count(values.get("fit_contrasts", 0), "pair")
        return [Text(f"The fit used all of its {pairs}. None was held back, so nothing checks it.")]
    key = "The recipe reported these figures itself."
    if "check_contrasts" in values and not view.mistake and view.spec["edit"]["recipe"] != "custom":
        key = "Beside the counts, these are measured on the check split: examples that were held back from the fit."
    return [Text("Diagnostics of the fit", "heading"), *findings.diagnostics(values), Text(key, "aside")]


def tensors(view: View) -> list[Block]:
    blocks: list[Block] = [Text(_match(view.build["arms"])), _map(view.build)] if view.build else []
    if view.build and view.build["spectrum"]:
        blocks.append(_spectrum(view.build))
    if view.fit and view.fit["diagnostics"]:
        blocks += _diagnostics(view, view.fit["diagnostics"])
    if view.spec.get("edit") and not view.mistake:
        settings = [[key, str(value)] for key, value in view.spec["edit"].items() if value not in (None, [], {})]
        blocks.append(Fold("The recipe's settings", [Table(["setting", "value"], settings)]))
    return blocks


def _match(arms: dict[str, Json]) -> str:
    own = arms["edit"]["change"]
    gaps = [abs(b / a - 1) for arm in arms.values() for a, b in zip(own, arm["change"], strict=True) if a]
    said = f"Matrix by matrix, |dW|/|W| runs from {percent(min(own))} to {percent(max(own))}."
    if len(arms) > 1:
        said += f" The controls match it within {percent(max(gaps, default=0))} of its value, in other directions."
    return said


def _map(build: Json) -> Figure:
    places, arms = [_place(path) for path in build["paths"]], build["arms"]
    controls = [figures["change"] for arm, figures in arms.items() if arm != "edit"]
    shown = {"edit": arms["edit"]["change"]}
    if controls:
        shown["controls"] = [median(values) for values in zip(*controls, strict=True)]
    layers = list(range(min(places)[0], max(places)[0] + 1))
    cells = {arm: dict(zip(places, values, strict=True)) for arm, values in shown.items()}
    grid = {
        f"{arm} {kind}": [own.get((layer, kind)) for layer in layers]
        for arm, own in cells.items()
        for kind in sorted({kind for _, kind in places})
    }
    rows = [
        [str(layer), *(NONE if row[i] is None else f"{row[i]:.4%}" for row in grid.values())]
        for i, layer in enumerate(layers)
    ]
    caption = "|dW|/|W| by layer and writer: the stronger the shade, the larger the change."
    caption += " The controls' row is their median." * bool(controls)
    return Figure("shades", {"layers": layers, "grid": grid}, caption, Table(["layer", *grid], rows), False)


def _spectrum(build: Json) -> Block:
    shapes = [[value / row[0] for value in row] for row in build["spectrum"] if row and row[0]]
    ranks = [[row[k] for row in shapes if k < len(row)] for k in range(max(map(len, shapes), default=0))]
    if len(ranks) < 2:
        return Text("The spectrum is one singular value for each matrix." if ranks else "The update is zero.", "aside")
    points = [{"value": median(own), "low": min(own), "high": max(own)} for own in ranks]
    rows = [[str(k), *map(number, point.values())] for k, point in enumerate(points, 1)]
    caption = "The spectrum: each singular value as a share of the first, with its median and range over matrices."
    table = Table(["singular value", "median", "least", "most"], rows)
    if len(points) < _FEWEST_PLOTTED:
        return Fold("The spectrum", [Text(caption, "aside"), table])
    return Figure("spectrum", {"points": points}, caption, table)
