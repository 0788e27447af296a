"""A correction, set at the figures that it corrects: those whose names it gives in backticks."""

import re
from collections.abc import Sequence
from dataclasses import replace

from editledger.pages.blocks import Block, Figure, Fold, Line, Section, Span, Table, Text, spans
from editledger.pages.runs import TITLES
from editledger.record.files import Json

MARK = "†"
ANCHOR = "#the-frozen-text"


def later_corrections(notes: Sequence[Json]) -> list[Json]:
    return [note for note in notes if note.get("correction") and note["later"]]


def corrected(section: Section, notes: Sequence[Json]) -> Section:
    blocks = section.blocks
    for note in later_corrections(notes):
        stages = {title for stage, title in TITLES.items() if re.search(rf"\b{stage}", note["text"], re.I)}
        if not stages or section.title in stages or section.title not in TITLES.values():
            blocks = _with_note(blocks, note["text"])
    return replace(section, blocks=blocks)


def _with_note(blocks: Sequence[Block], text: str) -> list[Block]:
    names = {name.rpartition(".")[2] for name in re.findall(r"`([^`\n]+)`", text)}
    said = Text([Span(f"{MARK} Corrected", "warn", ANCHOR), " ", *in_code(text)], "correction")
    found: list[Block] = []
    for block in blocks:
        marked = block
        if isinstance(block, Table):
            marked = _marked(block, names)
        elif isinstance(block, Figure):
            marked = replace(block, table=_marked(block.table, names))
        if isinstance(block, Fold):
            found.append(replace(block, blocks=_with_note(block.blocks, text)))
        else:
            found += [block] if marked == block else [marked, said]
    return found


def in_code(text: str) -> list[Span]:
    """On one line, with what stood in backticks as code."""
    parts = " ".join(text.split()).split("`")
    return [Span(part, "code" if i % 2 else "") for i, part in enumerate(parts)]


def _marked(table: Table, names: set[str]) -> Table:
    def is_named(line: Line) -> bool:
        return any(span.text.partition(" (")[0].rpartition(".")[2] in names for span in spans(line)[:1])

    def marked(cell: Line) -> Line:
        return [*spans(cell), f" {MARK}"] if is_named(cell) else cell

    head = [f"{name} {MARK}" if is_named(name) else name for name in table.head]
    rows = [list(map(marked, row)) for row in table.rows]
    return table if (head, rows) == (list(table.head), list(map(list, table.rows))) else Table(head, rows)
