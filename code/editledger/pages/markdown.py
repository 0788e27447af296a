"""A story as GitHub's Markdown, for a pull request."""

import html
import re
from collections.abc import Iterable, Iterator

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
    spans,
    visible,
)
from editledger.pages.story import Story

_MARKUP = re.compile(r"[\\`*\[\]<>|~$]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])")
_OPENER = re.compile(r"^(\d*)([-+#=.)])(?=[-#=\s]|$)")
_CODE_OR_MARKUP = re.compile(r"(`+).+?\1|\\.|(<|!(?=\[)|\[(?=[^\]]*\]\((?!https?://)))", re.S)


def document(story: Story) -> str:
    return "\n\n".join([f"# {_escaped(story.title)}", _code(story.name), *_blocks(story.blocks())])


def fragment(title: str, blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, [f"# {_escaped(title)}", *_blocks(blocks)]))


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    ticks, pad = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{pad}{one_line(text)}{pad}{ticks}" if text else ""


def _fenced(text: str) -> str:
    return f"{_ticks(text, 3)}text\n{visible(text).rstrip()}\n{_ticks(text, 3)}"


def _line(line: Line, *, cell: bool = False) -> str:
    parts = []
    for text, style, _ in spans(line):
        if style == "code":
            parts.append(_code(text).replace("|", "\\|") if cell else _code(text))
        elif style in ("strong", "good", "bad", "warn", "even") and text.strip():
            parts.append(f"**{_escaped(text.strip())}**{' ' * text.endswith(' ')}")
        else:
            parts.append(_escaped(text))
    joined = "".join(parts).strip()
    return joined if cell else _OPENER.sub(r"\1\\\2", joined)


def _table(table: Table) -> str:
    rule = ["---:" if right else "---" for right in table.numeric()]
    head, *rows = ([_line(cell, cell=True) for cell in row] for row in (table.head, *table.rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows))


def _prose(source: str) -> str:
    """Still Markdown, but with no HTML, no image and only web links. The quote keeps an open fence inside it."""
    from markdown_it import MarkdownIt

    tamed = _CODE_OR_MARKUP.sub(lambda found: "\\" * bool(found[2]) + found[0], visible(source).strip())
    quoted = "\n".join(f"> {line}".rstrip() for line in tamed.split("\n"))
    reader = MarkdownIt().enable("table")
    reader.validateLink = lambda url: True  # type: ignore[method-assign]
    for token in (each for block in reader.parse(quoted) for each in (block, *(block.children or ()))):
        link = str(token.attrs.get("href", "https://"))
        if token.type in ("html_block", "html_inline", "image") or not link.startswith(("http://", "https://")):
            return _fenced(source)
    return quoted


def _blocks(blocks: Iterable[Block]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Section(title, inner):
                yield f"## {_escaped(title)}"
                yield from _blocks(inner)
            case Text(line, role):
                yield {"heading": "### {}", "alarm": "> [!CAUTION]\n> **{}**"}.get(role, "{}").format(_line(line))
            case Prose(source):
                yield _prose(source)
            case Code(text):
                yield _fenced(text)
            case Items(lines):
                yield "\n".join(f"- {_line(line)}" for line in lines)
            case Facts(rows):
                yield "\n".join(f"- **{_escaped(label)}:** {_line(line)}" for label, line in rows)
            case Table():
                yield _table(block)
            case Figure(table=table, caption=caption, brief=brief):
                yield from _blocks([table if brief else Fold(f"{re.split('[:,]', caption)[0]}, in numbers", [table])])
            case Replies(title, prompt, sides):
                yield _line([*spans(title), f" {prompt}"])
                yield "\n".join(
                    [
                        f"| {' | '.join(_line(who, cell=True) for who, _ in sides)} |",
                        "| --- " * len(sides) + "|",
                        f"| {' | '.join(_line(reply, cell=True) for _, reply in sides)} |",
                    ]
                )
            case Fold(summary, inner):
                yield f"<details><summary>{html.escape(one_line(summary))}</summary>"
                yield from _blocks(inner)
                yield "</details>"
