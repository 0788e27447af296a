"""Figures as inline SVG. Colours are CSS variables, so one drawing serves light, dark and print."""

import io
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from editledger.record.files import Json, sha256_json

INK, QUIET, RULE, ACCENT, PAPER, AGAINST = (f"#00000{n}" for n in range(1, 7))
_VARIABLES = {INK: "ink", QUIET: "quiet", RULE: "rule", ACCENT: "accent", PAPER: "paper", AGAINST: "warn"}
_WIDTH = 350
"""In points. Narrow, so that the lettering is still legible on a phone."""
_STYLE: dict[Any, Any] = {
    **{key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"},
    "svg.fonttype": "none",
    "font.size": 11.5,
    "text.parse_math": False,
    "text.color": QUIET,
    "axes.labelcolor": QUIET,
    "axes.edgecolor": RULE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "xtick.color": RULE,
    "xtick.labelcolor": QUIET,
    "ytick.labelcolor": QUIET,
    "ytick.left": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 6,
}
_CLUTTER = re.compile(r'<style.*?</style>|(?<=<g) id="[^"]*"|(?<=px) \'DejaVu[^;"]*|font-family: [^;"]*;?', re.S)


def svg(plot: str, data: Json) -> str:
    with matplotlib.rc_context(), warnings.catch_warnings():
        dict.update(matplotlib.rcParams, _STYLE, **{"svg.hashsalt": sha256_json(data)})  # already valid
        warnings.filterwarnings("ignore", "Glyph")  # the browser sets the text, in its own fonts
        stream = io.StringIO()
        figure = _PLOTS[plot](**data).get_figure(root=True)
        blank = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        FigureCanvasSVG(figure).print_svg(stream, metadata=blank)  # type: ignore[no-untyped-call]
    text = _CLUTTER.sub("", stream.getvalue().partition("<svg ")[2])
    text = re.sub(r"(?<=: )#00000[1-6]", lambda found: f"var(--{_VARIABLES[found[0]]})", text)
    return "<svg " + re.sub(r"\s*\n\s*", " ", text)


def _axes(height: float, left: float, x: str, y: str = "", top: float = 22) -> Axes:
    """Margins are given in points, since an automatic layout would draw everything twice."""
    whole = height + top + 42
    figure = Figure((_WIDTH / 72, whole / 72), frameon=False)
    axes = figure.add_axes((left / _WIDTH, 42 / whole, 1 - (left + 14) / _WIDTH, height / whole), facecolor="none")
    axes.set_xlabel(x)
    axes.xaxis.set_label_coords(0.5, -25 / height)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.set_title("", y=1)
    if y:
        figure.text(0, 1 - 11 / whole, y)
        axes.grid(axis="y", color=RULE, linewidth=0.5)
        axes.set_axisbelow(True)
    return axes


def _shortened(label: str) -> str:
    return label if len(label) <= 22 else f"{label[:10]}…{label[-11:]}"


def _rows(labels: list[str], step: float, x: str, top: float) -> Axes:
    labels = [_shortened(label) for label in labels]
    axes = _axes(step * len(labels), 14 + 6.2 * max(map(len, labels)), x, top=top)
    axes.yaxis.set_visible(False)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    for y, label in enumerate(labels):
        axes.text(-0.03, y, label, transform=axes.get_yaxis_transform(), ha="right", va="center", color=INK)
    return axes


def forest(rows: list[Json], axis: str, lines: dict[str, float] | None = None) -> Axes:
    """A row has a value with its interval, or only a range, which may be open at one end, or only a note."""
    lines = lines or {}
    axes = _rows(
        [row["label"] for row in rows], 32 if len(rows) < 7 or "tag" in rows[0] else 23, axis, 22 if lines else 6
    )
    known = [0, *lines.values(), *(x for row in rows for x in (row.get("low"), row.get("high"), *row.get("dots", ())))]
    least, most = (pick(x for x in known if x is not None) for pick in (min, max))
    pad = (most - least or 1) * (0.2 if lines else 0.06)
    axes.set_xlim(least - pad, most + pad)
    axes.axvline(0, color=QUIET, linewidth=0.8)
    for name, at in lines.items():
        axes.axvline(at, color=QUIET, linewidth=0.8, linestyle=(0, (2, 3)))
        axes.text(at, 1.03, name, transform=axes.get_xaxis_transform(), ha="left" if at > 0 else "right")
    for y, row in enumerate(rows):
        colour = ACCENT if row.get("main") else QUIET
        if "note" in row:
            axes.text(0, y, row["note"], ha="center", va="center", style="italic", bbox={"color": PAPER})
        elif "value" not in row:
            ends = [
                least - pad if row["low"] is None else row["low"],
                most + pad if row["high"] is None else row["high"],
            ]
            axes.plot(ends, [y, y], color=ACCENT, alpha=0.25, linewidth=11, solid_capstyle="butt")
            for end, key, arrow in zip(ends, ("low", "high"), "<>", strict=True):
                marker, size = (arrow, 6) if row[key] is None else ("|", 11)
                axes.plot(end, y, marker, color=ACCENT, markersize=size, markeredgewidth=1.4, clip_on=False)
        else:
            if row.get("tag"):
                axes.text(1, y - 0.14, row["tag"], transform=axes.get_yaxis_transform(), ha="right", color=INK)
            if dots := row.get("dots"):
                axes.plot(dots, [y + 0.27] * len(dots), "o", color=colour, alpha=0.6, markersize=3.5, markeredgewidth=0)
            axes.plot([row["low"], row["high"]], [y, y], color=colour, linewidth=2.2 if row.get("main") else 1.2)
            axes.plot(row["value"], y, "o" if row.get("main") else "s", color=colour, ms=8 if row.get("main") else 4.5)
    return axes


def margins(rows: list[Json]) -> Axes:
    """Each guardrail's harm as a multiple of its margin, with a line on to the worst that is not ruled out."""
    axes = _rows([row["label"] for row in rows], 26, "harm, as a multiple of the margin", 22)
    ends = [0, 1, *(row[key] for row in rows for key in ("value", "worst"))]
    pad = 0.12 * (max(ends) - min(ends))
    axes.set_xlim(min(ends) - pad, max(ends) + pad)
    axes.axvspan(1, max(ends) + pad, color=AGAINST, alpha=0.12, linewidth=0)
    axes.axvline(0, color=QUIET, linewidth=0.8)
    axes.axvline(1, color=AGAINST, linewidth=1)
    axes.text(1, 1.05, "margin", transform=axes.get_xaxis_transform(), ha="center", color=AGAINST)
    for y, row in enumerate(rows):
        colour = ACCENT if row["holds"] else AGAINST
        axes.plot([row["value"], row["worst"]], [y, y], "-|", color=colour, markevery=[1], markersize=9)
        axes.plot(row["value"], y, "o", color=colour, markersize=8)
    return axes


def race(leads: list[tuple[float, bool]], decisive: float) -> Axes:
    """The edit's lead over each placebo as a z, and whether that placebo was beaten."""
    axes = _axes(110, 34, "placebos, the closest first", "the edit's lead, in standard errors", 26)
    axes.axhline(0, color=QUIET, linewidth=0.8)
    axes.axhline(decisive, color=INK, linewidth=0.8, linestyle=(0, (2, 3)))
    for beaten, colour, marker in (True, ACCENT, "o"), (False, AGAINST, "v"):
        places = [i for i, (_, fate) in enumerate(leads) if fate == beaten]
        heights = [leads[i][0] for i in places]
        axes.vlines(places, 0, heights, color=colour, linewidth=1)
        axes.plot(places, heights, marker, color=colour, clip_on=False)
    axes.set_xticks([])
    axes.margins(0.04, 0.12)
    return axes


def shades(layers: list[int], grid: dict[str, list[float | None]]) -> Axes:
    axes = _rows(list(grid), 22, "layer", 22)
    most = max(value or 0 for row in grid.values() for value in row) or 1
    for y, (name, row) in enumerate(grid.items()):
        cells = [(layer, value) for layer, value in zip(layers, row, strict=True) if value is not None]
        colours = [(ACCENT if name.startswith("edit") else QUIET, 0.05 + 0.85 * value / most) for _, value in cells]
        axes.broken_barh([(layer - 0.46, 0.92) for layer, _ in cells], (y - 0.44, 0.88), facecolors=colours)
    axes.set_xlim(layers[0] - 0.5, layers[-1] + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.annotate(f"strongest shade: {most:.2%}", (1, 1), (0, 6), "axes fraction", "offset points", ha="right")
    return axes


def heat_map(rows: list[str], layers: int, cells: list[tuple[int, int, float]], marked: list[list[int]]) -> Axes:
    """Layers run across. A cell is a row, a layer and a signed share, and the `marked` rows and layers are outlined."""
    step = max(min(17, 400 / len(rows)), 0.5)
    every = math.ceil(13 / step)  # so that labels never overlap
    axes = _rows([label if i % every == 0 else "" for i, label in enumerate(rows)], step, "layer", 24)
    axes.set_xlim(-0.5, layers - 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(12, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.spines[:].set_visible(True)
    most = max(abs(share) for _, _, share in cells) or 1
    for row, layer, share in cells:
        if abs(share) > most / 100:  # anything fainter could not be seen
            shade = ACCENT if share > 0 else AGAINST, abs(share) / most
            axes.add_artist(Rectangle((layer - 0.5, row - 0.5), 1, 1, facecolor=shade, linewidth=0))
    for row, layer in marked:
        outline = Rectangle((layer - 0.5, row - 0.5), 1, 1, fill=False, edgecolor=INK, linewidth=1.3, clip_on=False)
        axes.add_artist(outline)
    for right, colour, share in ((-72, AGAINST, -most), (0, ACCENT, most)):
        key = f"■ {share:+.0%}" if most >= 0.1 else f"■ {share:+.2%}"
        axes.annotate(key, (1, 1), (right, 7), "axes fraction", "offset points", ha="right", color=colour)
    return axes


def _series(axes: Axes, first: int, points: list[Json]) -> None:
    places = range(first, first + len(points))
    low, value, high = ([point[key] for point in points] for key in ("low", "value", "high"))
    axes.fill_between(places, low, high, color=ACCENT, alpha=0.16, linewidth=0)
    axes.plot(places, value, "o-", color=ACCENT, markersize=3.5)
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def spectrum(points: list[Json]) -> Axes:
    axes = _axes(80, 40, "singular value", "share of the first", 26)
    _series(axes, 1, points)
    axes.set_ylim(0, 1.06)
    return axes


def curve(points: list[Json], selected: int) -> Axes:
    axes = _axes(150, 46, "block", "effect, in nats")
    axes.axhline(0, color=QUIET, linewidth=0.8)
    _series(axes, 0, points)
    axes.axvline(selected, color=INK, linewidth=0.8, linestyle=(0, (2, 3)))
    axes.plot(selected, points[selected]["value"], "o", color=INK, markersize=10, fillstyle="none")
    side = "left" if selected < len(points) / 2 else "right"
    at = max(selected, len(points) / 5)  # clear of the axis's own title
    axes.text(at, 1.05, f"selected: block {selected}", transform=axes.get_xaxis_transform(), ha=side, color=INK)
    return axes


def looks(path: list[Json]) -> Axes:
    axes, tasks = _axes(130, 40, "tasks seen", "z"), [look["tasks"] for look in path]
    for bound in ("success", "futility"):
        axes.plot(tasks, [look[bound] for look in path], "_--", color=QUIET, linewidth=0.9, markersize=12)
        lift = 2 if bound == "success" else -9
        axes.annotate(bound, (tasks[-1], path[-1][bound]), (12, lift), textcoords="offset points")
    axes.plot(tasks, [look["z"] for look in path], "o-", color=ACCENT)
    axes.set_xlim(0, tasks[-1] * 1.25)
    axes.margins(y=0.15)
    return axes


def trade_off(points: list[tuple[str, float, float]]) -> Axes:
    axes = _axes(150, 50, "damage, as a multiple of the threshold", "target effect, Δ log p")
    axes.axvline(1, color=INK, linewidth=0.8, linestyle=(0, (2, 3)))
    axes.axhline(0, color=QUIET, linewidth=0.8)
    axes.plot([x for _, x, _ in points], [y for _, _, y in points], "o", color=ACCENT, clip_on=False)
    for label, x, y in points[:24]:
        axes.annotate(label, (x, y), (5, 4), textcoords="offset points", color=INK)
    axes.margins(0.1, 0.15)
    return axes


def gain_by_dose(
    metric: str, points: list[tuple[float, float, bool]], frontier: list[tuple[str, float, float]]
) -> Axes:
    axes = _axes(150, 50, "dose, as mean KL on ordinary text", f"gain in {metric}")
    axes.axhline(0, color=QUIET, linewidth=0.8)
    for broken, marker in (False, "o"), (True, "x"):
        own = [(dose, gain) for dose, gain, broke in points if broke == broken]
        axes.plot([x for x, _ in own], [y for _, y in own], marker, color=QUIET, clip_on=False)
    axes.plot([x for _, x, _ in frontier], [y for _, _, y in frontier], "o-", color=ACCENT, clip_on=False)
    for label, x, y in frontier:
        axes.annotate(label, (x, y), (-4, 6), textcoords="offset points", color=INK, ha="right")
    for _, x, y in frontier[-1:]:
        axes.plot(x, y, "o", color=INK, markersize=12, fillstyle="none", clip_on=False)
    axes.margins(0.1, 0.15)
    return axes


_PLOTS: dict[str, Callable[..., Axes]] = {
    f.__name__: f for f in (forest, margins, race, shades, heat_map, spectrum, curve, looks, trade_off, gain_by_dose)
}
