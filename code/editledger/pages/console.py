"""Blocks on a terminal. No text is read as markup, and piped output is never wrapped or cut."""

import io
import re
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

_LOOKS = {"code": "cyan", "strong": "bold", "quiet": "dim", "bar": "blue", "counterbar": "yellow", "even": "bold"}
_LOOKS |= {"good": "bold green", "bad": "bold red", "warn": "bold yellow"}
_ROLES = {"": "", "aside": "dim", "heading": "bold", "alarm": "bold red", "correction": ""}
_MEASURE = 100


def tolerate_any_text() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def draw(blocks: Iterable[Block], *, unfold: bool = True, crop: bool = False) -> None:
    """With `crop`, a table's rows are cut at the terminal's edge, which is quick however many there are."""
    tolerate_any_text()
    screen = _Screen(unfold, crop)
    with screen.console:
        for i, part in enumerate(screen.parts(blocks)):
            if i:
                screen.console.line()
            screen.console.print(part, soft_wrap=isinstance(part, Styled | Segments))


def _styled(line: Line, style: str = "") -> Styled:
    return Styled.assemble(*((one_line(s.text), _LOOKS.get(s.style, "")) for s in spans(line)), style=style)


class _Screen:
    def __init__(self, unfold: bool, crop: bool) -> None:
        self.console, self.unfold, self.crop = Console(markup=False, highlight=False, emoji=False), unfold, crop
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
                    text = visible(source).strip()
                    if self.width and "```" not in text:  # a paragraph's own line ends would leave it ragged
                        text = re.sub(r"(?<=\S)\n(?=[^\W\d])", " ", text)
                    yield self.wrapped(Styled(text), "│ ", "│ ")
                case Code(text):
                    yield Styled("\n".join(f"  {line}" for line in visible(text).rstrip().split("\n")), "cyan")
                case Items(lines):
                    yield Styled("\n").join(self.wrapped(_styled(line), "- ", "  ") for line in lines)
                case Facts(rows):
                    yield self.facts(rows)
                case Table():
                    yield from self.table(block)
                case Figure(brief=brief, table=table):
                    yield from self.table(table) if brief or self.unfold else []
                case Replies(title, prompt, sides):
                    said = [(_styled(who).plain, reply) for who, reply in sides]
                    yield _styled(title) + "\n" + self.facts([("prompt", prompt)] * bool(prompt) + said)
                case Fold(summary, inner):
                    yield from self.parts([Text(summary, "heading"), *inner] if self.unfold else [])

    def wrapped(self, text: Styled, first: str = "", rest: str = "") -> Styled:
        lines = list(text.split(allow_blank=True))
        if self.width:  # rich would cut a word too long for the line, such as a hash
            piece = re.compile(rf"(\S.{{0,{max(20, min(self.width, _MEASURE) - len(first)) - 2}}}(?!\S)|\S+)\s*")
            lines = [
                part for line in lines for part in line.divide([m.start() for m in piece.finditer(line.plain)][1:])
            ]
        return Styled("\n").join(Styled.assemble((rest if i else first, "dim"), line) for i, line in enumerate(lines))

    def facts(self, rows: Sequence[tuple[str, Line]]) -> Styled:
        width = max((cell_len(one_line(label)) for label, _ in rows), default=0) + 2
        return Styled("\n").join(
            self.wrapped(_styled(line), set_cell_size(one_line(label), width), " " * width) for label, line in rows
        )

    def table(self, table: Table) -> Iterator[RenderableType]:
        rows: list[Sequence[Line]] = [[Span(name, "quiet") for name in table.head], *table.rows]
        cells = [[[(one_line(s.text), s.style) for s in spans(cell)] for cell in row] for row in rows]
        sizes = [[sum(cell_len(text) for text, _ in cell) for cell in row] for row in cells]
        widths, right = [max(column) for column in zip(*sizes, strict=True)], table.numeric()
        panels = [list(range(len(widths)))]
        if self.width and not self.crop and sum(widths) + 2 * len(widths) - 2 > self.width:
            if 3 * sum(right) < 2 * len(right):
                yield _folded(table, right)
                return
            panels = _panels(widths, self.width)
        looks = {name: Style.parse(look) for name, look in _LOOKS.items()} if self.console.color_system else {}
        for panel in panels:
            drawn = []
            for row, own in zip(cells, sizes, strict=True):
                line, gap = [], 0
                for i in panel:
                    gap += (widths[i] - own[i]) * right[i]
                    if own[i]:
                        line += [Segment(" " * gap), *(Segment(text, looks.get(style)) for text, style in row[i])]
                        gap = 0
                    gap += (widths[i] - own[i]) * (not right[i]) + 2
                if self.width and self.crop and Segment.get_line_length(line) > self.width:
                    line = [*Segment.adjust_line_length(line, self.width - 1), Segment("…")]
                drawn += [*line, Segment.line()]
            yield Segments(drawn)


def _panels(widths: list[int], most: int) -> list[list[int]]:
    """A table of figures that is too wide goes on below, with its first column repeated."""
    panels = [[0]]
    for i in range(1, len(widths)):
        if len(panels[-1]) > 1 and sum(widths[j] + 2 for j in panels[-1]) + widths[i] > most:
            panels.append([0])
        panels[-1].append(i)
    return panels


def _folded(table: Table, right: list[bool]) -> RenderableType:
    from rich.table import Table as Grid

    grid = Grid(box=None, pad_edge=False, header_style="dim")
    for name, aligned in zip(table.head, right, strict=True):
        grid.add_column(_styled(name), justify="right" if aligned else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*map(_styled, row))
    grid.columns[0].no_wrap = True
    return grid
