"""The story of a gain, broken down by the tasks' columns."""

from typing import NamedTuple

from editledger.pages.blocks import Block, Figure, Table, Text
from editledger.pages.words import bounds, number, signed
from editledger.record.files import Json
from editledger.record.view import Recount
from editledger.schema.measures import Measure, Measures

_PLOTTED = 12


class Part(NamedTuple):
    value: str
    tasks: float
    gain: Measure


def parts_of(measures: Measures, details: Json, recount: Recount) -> dict[str, list[Part]]:
    """By column."""
    found = {}
    for column, among in (dict.fromkeys(details.get("by") or (), measures) | recount.by).items():
        start = f"by.{column}."
        names = [name.removesuffix(".gain") for name in among if name.startswith(start) and name.endswith(".gain")]
        parts = [Part(name.removeprefix(start), among[f"{name}.tasks"].value, among[f"{name}.gain"]) for name in names]
        if parts:
            found[column] = parts
    return found


def lopsided(columns: dict[str, list[Part]], gain: float) -> str:
    """Empty unless one kind of task has the whole of a gain."""
    for column, parts in columns.items():
        gaining = [part for part in parts if part.gain.value > 0]
        if len(parts) > 1 and len(gaining) == 1 and gaining[0].gain.value >= gain > 0:
            return f"All the gain is on tasks whose {column} is “{gaining[0].value}”."
    return ""


def breakdowns(columns: dict[str, list[Part]], axis: str, *, recorded: bool) -> list[Block]:
    blocks: list[Block] = []
    for column, parts in columns.items():
        rows = [[part.value, number(part.tasks), signed(part.gain.value), bounds(part.gain)] for part in parts]
        table = Table([column, "tasks", "gain", "95% interval"], rows)
        plotted = [{"label": part.value, **vars(part.gain), "main": True} for part in parts]
        caption = f"The gain on each {column} of task, with its 95% interval."
        if not recorded:
            caption += " It was counted afterwards from the raw outcomes, and is no part of the verdict."
        figure = Figure("forest", {"rows": plotted, "axis": axis}, caption, table, keyed=True)
        blocks += [Text(f"By {column}", "heading"), figure if len(parts) <= _PLOTTED else table]
    return blocks
