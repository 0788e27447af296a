"""The pieces of a story. They hold plain text and no format: each renderer escapes what it must."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from editledger.record.files import Json

Style = Literal["", "code", "strong", "quiet", "good", "bad", "warn", "even", "bar", "counterbar"]


class Span(NamedTuple):
    text: str
    style: Style = ""
    link: str = ""
    """Relative to the page. Only the site follows it."""


Line = str | Span | list[str | Span]


@dataclass
class Text:
    line: Line
    role: Literal["", "aside", "heading", "alarm", "correction"] = ""


@dataclass
class Prose:
    """An author's Markdown."""

    source: str


@dataclass
class Code:
    text: str


@dataclass
class Items:
    lines: Sequence[Line]


@dataclass
class Facts:
    rows: Sequence[tuple[str, Line]]


@dataclass
class Table:
    head: Sequence[str]
    rows: Sequence[Sequence[Line]]

    def numeric(self) -> list[bool]:
        """Which columns hold figures, and so align right."""
        return [all(_FIGURE.fullmatch(plain(row[i])) for row in self.rows) for i in range(len(self.head))]


@dataclass
class Figure:
    plot: str
    """The name of a function in `plots`, which takes `data` as its arguments."""
    data: Json
    caption: str
    table: Table
    """The same numbers, for whoever cannot see the plot."""
    brief: bool = True
    """Whether the table is short enough to stand in for the plot in running text."""
    keyed: bool = False
    """The plot cannot be read without the table, so the two are shown together."""


@dataclass
class Replies:
    title: Line
    prompt: str
    sides: Sequence[tuple[Line, str]]


@dataclass
class Fold:
    """Detail that a reader opens."""

    summary: str
    blocks: "Sequence[Block]"


@dataclass
class Section:
    title: str
    blocks: "Sequence[Block]"


Block = Text | Prose | Code | Items | Facts | Table | Figure | Replies | Fold | Section

_FIGURE = re.compile(r"([-+]?\d[-+\d.,e%]*( (to|→|/) [-+\d.,e%]+)?|–)?")  # noqa: RUF001
# Control codes, marks that reorder text, and halves of surrogate pairs
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def spans(line: Line) -> list[Span]:
    return [Span(part) if isinstance(part, str) else part for part in (line if isinstance(line, list) else [line])]


def plain(line: Line) -> str:
    return line if isinstance(line, str) else "".join(span.text for span in spans(line))


def visible(text: str) -> str:
    """With whatever could steer a terminal or hide text spelt out as an escape."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return text if text.isprintable() else visible(text).replace("\n", "\\n").replace("\t", "\\t")
