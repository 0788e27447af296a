"""Patching items: a clean and a corrupt prompt, with the answer and the foil whose margin is scored."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from editledger.errors import BadInput, some, suggest
from editledger.formats.content import is_letter, squeeze
from editledger.formats.rows import FirstSeen, Row, shown
from editledger.formats.tables import read_rows

_COLUMNS = ("id", "split", "group", "clean", "corrupt", "answer", "foil", "joiner")
_SPLITS = {"dev": "dev", "development": "dev", "test": "test"}
_JOINERS = {"space": " ", "none": ""}
_MARK = re.compile(r"\\\[\[|\[\[(?P<name>[^\W\d]\w*):(?P<text>(?:(?!\[\[|\]\]).)*)(?P<end>\]\])?", re.S)


@dataclass(frozen=True)
class Prompt:
    """A prompt as the model will read it, without the marks around its spans."""

    text: str
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Where each span's characters begin and end."""


@dataclass(frozen=True)
class Item:
    """One question, asked so that the answer is right (clean) and so that it is not (corrupt)."""

    id: str
    split: str
    clean: Prompt
    corrupt: Prompt
    answer: str
    foil: str
    """These two follow a prompt directly, so they bring their own space."""
    group: str | None = None
    """Items of one group are resampled together."""


def read_items(path: Path) -> list[Item]:
    items = []
    ids = FirstSeen("id")
    for row in read_rows(path, _COLUMNS):
        items.append(_item(row))
        ids.add(items[-1].id, row)
    for split in ("dev", "test"):
        if not any(item.split == split for item in items):
            raise BadInput(
                f"{path}: no item has the `split` {split}. "
                "Add some: sites are selected on dev items and judged on test items."
            )
    return items


def _item(row: Row) -> Item:
    clean, corrupt = _prompt(row, "clean"), _prompt(row, "corrupt")
    if clean.text == corrupt.text:
        raise row.error("clean", "and `corrupt` are the same text. Change one: the assay contrasts them.")
    if clean.spans.keys() != corrupt.spans.keys():
        lacking = some(sorted(clean.spans.keys() ^ corrupt.spans.keys()), 5)
        raise row.error("clean", f"and `corrupt` do not both mark {lacking}. Mark the same spans in each.")
    answer, foil = _joined(row, clean.text)
    if squeeze(answer) == squeeze(foil):
        raise row.error("answer", f"and `foil` are both {shown(answer)}. Change one: the margin compares them.")
    return Item(
        id=row.required("id").strip(),
        split=_chosen(row, "split", _SPLITS),
        clean=clean,
        corrupt=corrupt,
        answer=answer,
        foil=foil,
        group=row.label("group"),
    )


def _joined(row: Row, prompt: str) -> list[str]:
    """The answer and the foil, with one joining for both."""
    words = [row.required(column).rstrip(" ") for column in ("answer", "foil")]
    starts = [word.lstrip()[0] for word in words]
    end = prompt[-1]
    if row.first("joiner"):
        joiner = _chosen(row, "joiner", _JOINERS)
    elif row.required("clean").endswith(" ") or any(word.startswith(" ") for word in words):
        joiner = " "
    elif end.isdigit() and all(start.isdigit() for start in starts):  # they go on with a number, as in a year
        joiner = ""
    else:
        joiner = " " if (is_letter(end) or end in ".,:;?!=)") and any(map(is_letter, starts)) else ""
    return [joiner + word.lstrip(" ") for word in words]


def _chosen(row: Row, column: str, meanings: dict[str, str]) -> str:
    word = row.required(column).strip().lower()
    if word not in meanings:
        raise row.error(column, f"is {shown(word)}. {suggest(word, meanings)}")
    return meanings[word]


def _prompt(row: Row, column: str) -> Prompt:
    """A span is marked as [[name:its text]]. A backslash before the brackets keeps them as text."""
    written = row.required(column).strip(" ")  # a stray space would change the tokens
    text, read = "", 0
    spans: dict[str, tuple[int, int]] = {}
    for mark in _MARK.finditer(written):
        text += written[read : mark.start()]
        read = mark.end()
        name = mark["name"]
        if not name:
            text += "[["
            continue
        if not mark["end"] or not mark["text"].strip():
            raise row.error(
                column, f"has the unfinished span {shown(mark[0])}. Write [[{name}:its text]], or \\[[ for brackets."
            )
        if name in spans or name in ("last", "all"):
            raise row.error(column, f"marks a span `{name}`, but that name is taken. Give it another.")
        inside = mark["text"].strip(" ")
        if mark["text"].startswith(" ") and text[-1:].strip():  # padding within a mark still parts two words
            text += " "
        spans[name] = len(text), len(text) + len(inside)
        text += inside
        if mark["text"].endswith(" ") and is_letter(written[read : read + 1]):
            text += " "
    return Prompt(text + written[read:], spans)
