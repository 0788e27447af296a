"""The story of a pre-test and of a sweep, worst news first."""

from collections.abc import Callable, Sequence
from statistics import fmean

from editledger.pages.blocks import Block, Figure, Fold, Line, Span, Table, Text, plain
from editledger.pages.words import NONE, code, count, fixed, mark, number, percent
from editledger.record.files import Json
from editledger.schema.arms import Arm

_Column = tuple[str, Callable[[Json], Line]]
_BAR = 8
_ABOUT = (
    "A pre-test replays logged text through the edit, and compares next-token probabilities at chosen points. A cell "
    "is one kind of point. KL is how far the probabilities moved, in nats, and a flip is a change of the top token."
)


def pretest(verdict: str, rule: str, cells: list[Json], worst: list[Json]) -> list[Block]:
    kinds = [cell for cell in cells if not (cell["band"] or cell["stratum"])]
    points = [cell for cell in kinds if cell["kind"] != "text"]
    blocks: list[Block] = [Text(headline(verdict, cells)), Text(_ABOUT, "aside"), Text(rule, "aside")]
    if any(cell["points"] for cell in points):
        blocks += [Text("By kind of point", "heading"), _table(points, _EFFECTS)]
        blocks += [Text(_KEY, "aside")]
    if text := [cell for cell in kinds if cell["kind"] == "text"]:
        blocks += [Text("Drift on ordinary text", "heading"), _table(text, _EFFECTS)]
    if worst:
        blocks.append(Fold("The points that moved most, other than the target", [_worst_points(worst)]))
    for part, title in (("band", "By depth band"), ("stratum", "By stratum")):
        if own := [cell for cell in cells if cell[part]]:
            blocks.append(Fold(title, [_table(own, _EFFECTS)]))
    arms: Json = next((cell["arms"] for cell in cells if cell["points"]), {"edit": {}})
    others = [arm for arm in arms if arm.startswith("entry:")]
    for figure in arms["edit"]:
        name, _, what = figure.rpartition(".")
        if what == "mass":
            title = "The watched token" if name == "watch" else f"The token group {name}"
            blocks.append(Fold(title, [_table(cells, _group(name, others))]))
        elif what == "margin":
            blocks.append(Fold(f"The margin {name}", [_table(cells, _margin(name, others))]))
    if beside := [arm for arm in arms if arm not in ("reference", "edit")]:
        columns = [(_arm(arm), _kl_and_flips(arm)) for arm in ("edit", *beside)]
        blocks.append(Fold("Beside controls and earlier entries: mean KL / top-1 flips", [_table(kinds, columns)]))
    return blocks


def headline(verdict: str, cells: list[Json]) -> list[str | Span]:
    return [mark(verdict), " · ", _worst_news(cells)]


def _worst_news(cells: list[Json]) -> str:
    if not (cell := next((cell for cell in cells if cell["judged"] and cell["points"]), None)):
        return "No point other than the target was measured, so damage could not have shown."
    own = cell["arms"]["edit"]
    return (
        f"The worst cell is {cell['name']}, at {number(cell['damage'])} times the threshold: a mean KL of "
        f"{number(own['kl'])}, with the top token changed at {own['flips']} of {count(cell['points'], 'point')}."
    )


def _table(cells: Sequence[Json], columns: Sequence[_Column]) -> Table:
    rows: list[list[Line]] = [
        [cell["name"], str(cell["points"]), *(read(cell) if cell["points"] else NONE for _, read in columns)]
        for cell in cells
    ]
    return Table(["cell", "points", *(name for name, _ in columns)], rows)


def _arm(arm: str) -> str:
    return arm.removeprefix("entry:")


def _of(figure: str, sign: str = "", arm: str = "edit") -> Callable[[Json], Line]:
    return lambda cell: fixed(cell["arms"][arm][figure], sign)


def _shift(figure: str, places: int = 3) -> Callable[[Json], Line]:
    return lambda cell: " → ".join(fixed(cell["arms"][arm][figure], "", places) for arm in ("reference", "edit"))


def _kl_and_flips(arm: str) -> Callable[[Json], Line]:
    return lambda cell: f"{fixed(cell['arms'][arm]['kl'])} / {cell['arms'][arm]['flips']}"


def _controls_kl(cell: Json) -> Line:
    values = [figures["kl"] for arm, figures in cell["arms"].items() if Arm(arm).role == "control"]
    return fixed(fmean(values) if values else None)


def _damage(cell: Json) -> Line:
    if not cell["judged"]:
        return ""
    return Span(fixed(cell["damage"], places=2), "strong" if cell["damage"] >= 1 else "")


_EFFECTS: list[_Column] = [
    ("damage", _damage),
    ("KL", _of("kl")),
    ("controls' KL", _controls_kl),
    ("max KL", _of("max_kl")),
    ("flips", lambda cell: str(cell["arms"]["edit"]["flips"])),
    ("Δ log p", _of("d_logp", "+")),
    ("p", _shift("p")),
]
_KEY = (
    "Damage is a multiple of the threshold, and is blank where a cell is not judged. p is the probability of the "
    "logged token, and an arrow leads from the reference to the edit. A dash marks a cell with no points."
)


_SWEEP_KEY = (
    "The target effect is the change in log p at the target, and a hollow bar goes the wrong way. Damage of 1 or more "
    "is damaging. It is the harm beyond the controls', and a sweep runs only one control, so a pre-test of the same "
    "variant, which runs more, gives a slightly different figure."
)


def _group(name: str, others: list[str]) -> list[_Column]:
    return [
        ("probability", _shift(f"{name}.mass")),
        ("reference log p", _of(f"{name}.logp", arm="reference")),
        ("Δ log p", _of(f"{name}.d_logp", "+")),
        *((f"Δ in {_arm(arm)}", _of(f"{name}.d_logp", "+", arm)) for arm in others),
        ("on top", _shift(f"{name}.top", 0)),
    ]


def _margin(name: str, others: list[str]) -> list[_Column]:
    return [
        ("margin", _shift(f"{name}.margin")),
        ("Δ", _of(f"{name}.d_margin", "+")),
        *((f"Δ in {_arm(arm)}", _of(f"{name}.d_margin", "+", arm)) for arm in others),
        ("least Δ", _of(f"{name}.least_d_margin", "+")),
        ("least margin", _of(f"{name}.least_margin", "+")),
        ("ahead", _shift(f"{name}.ahead", 0)),
    ]


def _worst_points(worst: list[Json]) -> Table:
    def top(point: Json) -> Line:
        before, after = (code(repr(point[key])) for key in ("top_before", "top_after"))
        return [before, " kept"] if before == after else [before, " → ", after]

    rows: list[list[Line]] = [
        [fixed(p["kl"]), p["kind"], p["task"], code(repr(p["logged"])), top(p), code(repr(p["context"]))] for p in worst
    ]
    return Table(["KL", "kind", "task", "logged", "top token", "after"], rows)


def sweep(variants: list[Json], tried: int, chosen: Json | None = None) -> list[Block]:
    ordered = sorted(variants, key=lambda variant: -(variant["damage"] or 0))
    most = {key: max(abs(v[key] or 0) for v in variants) or 1 for key in ("target_effect", "damage")}

    def bar(variant: Json, key: str) -> Span:
        value = variant[key] or 0
        length = round(_BAR * abs(value) / most[key])
        return Span("█" * length, "bar") if value >= 0 else Span("░" * length, "counterbar")

    rows: list[list[Line]] = [
        [
            Span(f"{i} chosen", "strong") if v is chosen else str(i),
            ", ".join(f"{key} {value}" for key, value in (v["change"] | {"size": percent(v["size"])}).items()),
            mark(v["verdict"]),
            fixed(v["target_effect"], "+", 3),
            bar(v, "target_effect"),
            fixed(v["damage"], places=2),
            bar(v, "damage"),
            v["worst_cell"] or NONE,
        ]
        for i, v in enumerate(ordered, 1)
    ]
    table = Table(["", "variant", "label", "target", "", "damage", "", "worst cell"], rows)
    points = [(plain(row[0]), v["damage"] or 0, v["target_effect"] or 0) for row, v in zip(rows, ordered, strict=True)]
    caption = "Target effect against damage. Variants are numbered from the most damaging; the line is the threshold."
    return [
        Text(f"{count(tried, 'variant')} tried in all, on fit and check data only."),
        Figure("trade_off", {"points": points}, caption, table, keyed=True),
        Text(_SWEEP_KEY, "aside"),
    ]
