"""Blocks as HTML. Every text is escaped here, and nothing on a page can ask another host for anything."""

import re
from collections.abc import Iterable
from functools import cache
from html import escape
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup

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
    Table,
    Text,
    one_line,
    plain,
    spans,
    visible,
)

ASSETS = Path(__file__).with_name("assets")
_TAGS = {"code": "code", "strong": "strong"}
_LONG = 20
"""Characters beyond which a cell may wrap."""


def render(template: str, **values: object) -> bytes:
    return _templates().get_template(template).render(values).encode()


def without_local_links(page: str) -> str:
    """For a page that has no site around it. A user's text is escaped, so every match is a link of ours."""
    return re.sub(r'<a href="(?!#|https?://)[^"]*">(.*?)</a>', r"\1", page)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(ASSETS), autoescape=True, undefined=StrictUndefined, trim_blocks=True, auto_reload=False
    )
    templates.globals["inlined"] = None
    templates.filters |= {
        "line": lambda line: Markup(_line(line)),
        "blocks": lambda blocks: Markup(_blocks(blocks)),
        "plain": lambda line: one_line(plain(line)),
        "anchor": _anchor,
    }
    return templates


@cache
def _reader() -> MarkdownIt:
    reader = MarkdownIt("js-default").disable("image")
    reader.validateLink = lambda url: url.startswith(("http://", "https://"))  # type: ignore[method-assign]
    return reader


def _anchor(title: str) -> str:
    return re.sub(r"\W+", "-", title.lower())


def _line(line: Line) -> str:
    parts = []
    for text, style, link in spans(line):
        part = escape(one_line(text))
        if style == "code" and re.fullmatch(r"[\w@+-]+(\.[\w@+ -]+)+", text):
            part = part.replace(".", ".<wbr>")  # a measure's name breaks only at its dots
        if tag := _TAGS.get(style):
            part = f"<{tag}>{part}</{tag}>"
        elif style:
            part = f'<span class="{style}">{part}</span>'
        parts.append(f'<a href="{escape(link)}">{part}</a>' if link else part)
    return "".join(parts)


def _table(table: Table) -> str:
    right = table.numeric()

    def row(cells: Iterable[Line], tag: str) -> str:
        drawn = []
        for cell, aligned in zip(cells, right, strict=True):
            kind = ' class="n"' if aligned else ' class="long"' if len(plain(cell)) > _LONG else ""
            drawn.append(f"<{tag}{kind}>{_line(cell)}</{tag}>")
        return f"<tr>{''.join(drawn)}</tr>\n"

    body = "".join(row(cells, "td") for cells in table.rows)
    head = row(table.head, "th")
    return f'<div class="wide" tabindex="0"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def _blocks(blocks: Iterable[Block]) -> str:
    return "\n".join(map(_block, blocks))


def _block(block: Block) -> str:
    match block:
        case Section(title, inner):
            return f'<section id="{_anchor(title)}"><h2>{_line(title)}</h2><div>\n{_blocks(inner)}\n</div></section>'
        case Text(line, "heading"):
            return f"<h3>{_line(line)}</h3>"
        case Text(line, role):
            return f'<p class="{role}">{_line(line)}</p>' if role else f"<p>{_line(line)}</p>"
        case Prose(source):
            return f'<div class="prose">{_reader().render(visible(source))}</div>'
        case Code(text):
            return f"<pre><code>{escape(visible(text).rstrip())}</code></pre>"
        case Items(lines):
            return f"<ul>{''.join(f'<li>{_line(line)}</li>' for line in lines)}</ul>"
        case Facts(rows):
            return f"<dl>{''.join(f'<dt>{_line(label)}</dt><dd>{_line(line)}</dd>' for label, line in rows)}</dl>"
        case Table():
            return _table(block)
        case Figure(plot, data, caption, table):
            from editledger.pages.plots import svg

            drawing = svg(plot, data).replace("<svg ", f'<svg role="img" aria-label="{escape(one_line(caption))}" ', 1)
            numbers = _table(table) if block.keyed else _block(Fold("The numbers", [table]))
            return f"<figure>{drawing}<figcaption>{_line(caption)}</figcaption></figure>\n{numbers}"
        case Replies(title, prompt, sides):
            said = "".join(f"<div><p>{_line(who)}</p><pre>{escape(visible(reply))}</pre></div>" for who, reply in sides)
            return f'<div class="replies"><p>{escape(visible(prompt))} {_line(title)}</p>{said}</div>'
        case Fold(summary, inner):
            return f"<details><summary>{_line(summary)}</summary>\n{_blocks(inner)}\n</details>"
