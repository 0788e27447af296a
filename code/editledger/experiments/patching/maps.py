"""A sweep as heat maps: layer by head, and layer by position."""

from editledger.experiments.patching.schema import Part
from editledger.experiments.patching.sites import Site
from editledger.pages.blocks import Block, Figure, Fold, Table, Text
from editledger.pages.words import NONE, fixed
from editledger.record.files import Json

PARTS: dict[Part, str] = {"head": "head", "attn": "attention write", "mlp": "MLP write", "block": "block's output"}
_HEAD_MAPS = 8
"""Of a sweep of heads by position, only the positions with the strongest cells are drawn."""
_Cells = dict[Site, tuple[str, float]]
"""Each site's row, and its share of the gap."""


def share(value: float | None) -> str:
    return f"{fixed(100 * value, '+', 1)}%" if value is not None else NONE


def maps(details: Json) -> list[Block]:
    shares = {Site.named(name): value for name, value in details["sweep"].items()}
    blocks = _head_maps({site: value for site, value in shares.items() if site.part == "head"}, details)
    whole: _Cells = {}
    for part in ("attn", "mlp", "block"):
        own = {site: value for site, value in shares.items() if site.part == part}
        if any(site.position for site in own):
            cells = {site: (_position(site.position, details), value) for site, value in own.items()}
            note = " The tokens are the first development item's, with the corrupt prompt's after an arrow."
            blocks += _map(f"Each {PARTS[part]}, by position", cells, details, note)
        else:
            whole |= {site: (PARTS[part], value) for site, value in own.items()}
    return blocks + (_map("Each layer", whole, details) if whole else [])


def _head_maps(shares: dict[Site, float], details: Json) -> list[Block]:
    by_position: dict[str, _Cells] = {}
    for site, value in shares.items():
        by_position.setdefault(site.position, {})[site] = f"head {site.head}", value
    strongest = sorted(by_position.items(), key=lambda own: -max(abs(value) for _, value in own[1].values()))
    drawn = []
    for position, cells in strongest[:_HEAD_MAPS]:
        title = f"Each head, at {_position(position, details)}" if position else "Each head"
        drawn.append(_map(title, cells, details))
    blocks = drawn[0] if drawn else []
    if len(drawn) > 1:
        blocks.append(Fold("The heads at the next strongest positions", [b for each in drawn[1:] for b in each]))
    return blocks


def _position(position: str, details: Json) -> str:
    clean, corrupt = (text.strip() or repr(text) for text in details["tokens"][position])
    tokens = clean if clean == corrupt else f"{clean}→{corrupt}"
    return f"{tokens} ({position})" if position.isdigit() else f"{position}: {tokens}"


def _map(title: str, cells: _Cells, details: Json, note: str = "") -> list[Block]:
    rows = {label: row for row, label in enumerate(dict.fromkeys(label for label, _ in cells.values()))}
    layers = 1 + max(site.layer for site in cells)
    marked = [[rows[label], site.layer] for site, (label, _) in cells.items() if site.name in details["selected"]]
    grid = [[label, *[NONE] * layers] for label in rows]
    for site, (label, value) in cells.items():
        grid[rows[label]][1 + site.layer] = share(value)
    drawn = [(rows[label], site.layer, value) for site, (label, value) in cells.items()]
    caption = f"{title}: the share of the gap that a patch there moves alone, on the development items."
    if marked:
        caption += " Outlined cells were selected."
    data = {"rows": list(rows), "layers": layers, "cells": drawn, "marked": marked}
    table = Table(["layer", *map(str, range(layers))], grid)
    return [Text(title, "heading"), Figure("heat_map", data, caption + note, table, brief=False)]
