"""Blocks on a terminal. No text is read as markup, and piped output is never wrapped or cut."""

import io
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text as Styled

from editledger.pages.blocks import (
    Block,
    Code,
    Facts,
    Figure,
    Fold,
    Items,
    Line,
    Prose,
    Replies,
    Section,
    Span,
    Table,
    Text,
    one_line,
    spans,
    visible,
)

_LOOKS = {"code": "cyan", "strong": "bold", "quiet": "dim", "bar": "blue", "even": "bold"}
_LOOKS |= {"good": "bold green", "bad": "bold red", "warn": "bold yellow"}
_ROLES = {"": "", "aside": "dim", "heading": "bold", "alarm": "bold red"}
_MEASURE = 100
_MOST_LAID_OUT = 60
"""Rows beyond which rich's own table is too slow."""


def tolerate_any_text() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def draw(blocks: Iterable[Block], *, unfold: bool = True) -> None:
    tolerate_any_text()
    screen = _Screen(unfold)
    with screen.console:
        for i, part in enumerate(screen.parts(blocks)):
            if i:
                screen.console.line()
            screen.console.print(part, soft_wrap=isinstance(part, Styled | Segments))


def _styled(line: Line, style: str = "") -> Styled:
    return Styled.assemble(*((one_line(s.text), _LOOKS.get(s.style, "")) for s in spans(line)), style=style)


class _Screen:
    def __init__(self, unfold: bool) -> None:
        self.console, self.unfold = Console(markup=False, highlight=False, emoji=False), unfold
        self.width = self.console.width if self.console.is_terminal else None

    def parts(self, blocks: Iterable[Block]) -> Iterator[RenderableType]:
        for block in blocks:
            match block:
                case Section(title, inner):
                    rule = "─" * max(3, min(self.width or 72, _MEASURE) - cell_len(title) - 4)
                    yield Styled.assemble(("── ", "dim"), (one_line(title), "bold"), (f" {rule}", "dim"))
                    yield from self.parts(inner)
                case Text(line, role):
                    yield self.wrapped(_styled(line, _ROLES[role]))
                case Prose(source):
                    yield self.wrapped(Styled(visible(source).strip()), "│ ", "│ ")
                case Code(text):
                    yield Styled("\n".join(f"  {line}" for line in visible(text).rstrip().split("\n")), "cyan")
                case Items(lines):
                    yield Styled("\n").join(self.wrapped(_styled(line), "- ", "  ") for line in lines)
                case Facts(rows):
                    yield self.facts(rows)
                case Table():
                    yield self.table(block)
                case Figure(brief=brief, table=table):
                    yield from [self.table(table)] if brief or self.unfold else []
                case Replies(title, prompt, sides):
                    said = [(_styled(who).plain, reply) for who, reply in sides]
                    yield _styled(title) + "\n" + self.facts([("prompt", prompt)] * bool(prompt) + said)
                case Fold(summary, inner):
                    yield from self.parts([Text(summary, "heading"), *inner] if self.unfold else [])

    def wrapped(self, text: Styled, first: str = "", rest: str = "") -> Styled:
        lines = text.split(allow_blank=True)
        if self.width:  # a word too long for the line, such as a hash, is left whole
            lines = text.wrap(self.console, max(20, min(self.width, _MEASURE) - len(first)), overflow="ellipsis")
            if "…" in "".join(line.plain for line in lines) and "…" not in text.plain:
                lines = text.split(allow_blank=True)
        return Styled("\n").join(Styled.assemble((rest if i else first, "dim"), line) for i, line in enumerate(lines))

    def facts(self, rows: Sequence[tuple[str, Line]]) -> Styled:
        width = max((cell_len(one_line(label)) for label, _ in rows), default=0) + 2
        return Styled("\n").join(
            self.wrapped(_styled(line), set_cell_size(one_line(label), width), " " * width) for label, line in rows
        )

    def table(self, table: Table) -> RenderableType:
        rows: list[Sequence[Line]] = [[Span(name, "quiet") for name in table.head], *table.rows]
        cells = [[[(one_line(s.text), s.style) for s in spans(cell)] for cell in row] for row in rows]
        sizes = [[sum(cell_len(text) for text, _ in cell) for cell in row] for row in cells]
        widths, right = [max(column) for column in zip(*sizes, strict=True)], table.numeric()
        if self.width and sum(widths) + 2 * len(widths) - 2 > self.width and len(rows) <= _MOST_LAID_OUT:
            return _folded(table, right)
        looks = {name: Style.parse(look) for name, look in _LOOKS.items()} if self.console.color_system else {}
        drawn = []
        for row, own in zip(cells, sizes, strict=True):
            line, gap = [], 0
            for cell, size, width, aligned in zip(row, own, widths, right, strict=True):
                gap += (width - size) * aligned
                if size:
                    line += [Segment(" " * gap), *(Segment(text, looks.get(style)) for text, style in cell)]
                    gap = 0
                gap += (width - size) * (not aligned) + 2
            if self.width and len(rows) > _MOST_LAID_OUT:
                line = Segment.adjust_line_length(line, self.width, pad=False)
            drawn += [*line, Segment.line()]
        return Segments(drawn)


def _folded(table: Table, right: list[bool]) -> RenderableType:
    from rich.table import Table as Grid

    grid = Grid(box=None, pad_edge=False, header_style="dim")
    for name, aligned in zip(table.head, right, strict=True):
        grid.add_column(_styled(name), justify="right" if aligned else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*map(_styled, row))
    return grid
