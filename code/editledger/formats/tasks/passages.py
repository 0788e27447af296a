"""Ordinary prose as text tasks."""

import re
from collections.abc import Iterator
from pathlib import Path

from editledger.errors import BadInput
from editledger.formats.content import squeeze
from editledger.formats.tables import read_text
from editledger.formats.tasks.task import Task

MOST_WORDS = 80
_MOST_CHARACTERS = 12 * MOST_WORDS  # for scripts that put no spaces between words
_SENTENCE = re.compile(r""".+?(?:[.!?\u0964]["'\u201d\u2019)]* |[\u3002\uff01\uff1f]+|\Z)""")
_WORD = re.compile(rf"\S{{1,{_MOST_CHARACTERS}}} ?")


def read_passages(path: Path) -> list[Task]:
    """A text file's paragraphs, with long ones cut at the ends of sentences. A repeat counts once."""
    paragraphs = map(squeeze, re.split(r"\n\s*\n", read_text(path)))
    passages = dict.fromkeys(piece for paragraph in paragraphs for piece in _pieces(paragraph))
    if not passages:
        raise BadInput(f"{path} has no text. Add some paragraphs.")
    return [Task(id=f"passage-{number}", continuation=text) for number, text in enumerate(passages, 1)]


def _too_long(text: str) -> bool:
    return len(text) > _MOST_CHARACTERS or len(text.split()) > MOST_WORDS


def _pieces(paragraph: str) -> Iterator[str]:
    piece = ""
    for sentence in _SENTENCE.findall(paragraph):
        for part in _WORD.findall(sentence) if _too_long(sentence) else [sentence]:
            if piece and _too_long(piece + part):
                yield piece.strip()
                piece = ""
            piece += part
    if piece:
        yield piece.strip()
