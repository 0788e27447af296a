"""What a fit may read, and how what it has read is recorded: each task's id and content hash, with a tab between."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Protocol

from editledger.errors import BadInput
from editledger.formats.pairs import Pair, read_pairs
from editledger.formats.tasks import Task, read_tasks
from editledger.formats.transcripts import Transcript, read_transcripts
from editledger.record.files import Json


@dataclass(frozen=True)
class Finding:
    """What a finished assay hands on to a recipe."""

    pairs: list[Pair]
    """From its development items."""
    layers: list[int]
    """Those of the sites that it selected."""
    sites: list[str]
    """Strongest first, without positions: head.9.9 (layer, then head), attn.3, mlp.3 or block.10."""


class Sources(Protocol):
    """An entry's files and the earlier entries, as a fit reaches them."""

    def material(self, relative: str) -> Path: ...

    def code(self, function: str) -> bytes:
        """The hashed bytes of an author's function."""

    def finding(self, assay: str, *, needs_layers: bool) -> Finding: ...


def texts_of(task: Task) -> list[str]:
    """The plain texts that a task shows the model, each of which a recipe might have read on its own."""
    if task.messages:
        return [message["content"] for message in task.messages if message["role"] == "user"]
    endings = [*task.choices, task.continuation] if task.choices or task.continuation else []
    prompt = task.prompt or ""
    texts = [prompt, *(f"{prompt} {ending}" for ending in endings if ending)]
    return [text for text in texts if text.strip()]


def of_texts(texts: Iterable[str]) -> list[str]:
    return [key for text in texts if text.strip() for key in _known_as("", [text])]


def _known_as(name: str, texts: Iterable[object] = (), *contents: str) -> list[str]:
    """A task's id with each hash under which a pool might hold it."""
    hashes = [*contents, *(Task(prompt=text).content for text in texts if text and isinstance(text, str))]
    return [f"{name}\t{content}" for content in dict.fromkeys(hashes or [""])]


def _of_messages(name: str, messages: Sequence[Json]) -> list[str]:
    asked = tuple(takewhile(lambda message: message["role"] != "assistant", messages))
    return _known_as(name, [m.get("content") for m in messages if m["role"] == "user"], Task(messages=asked).content)


def of_transcripts(transcripts: Sequence[Transcript]) -> list[str]:
    known = (_of_messages(t.task, t.messages) if t.messages else _known_as(t.task, [t.prompt]) for t in transcripts)
    # A transcript names its task in a set that is not known, and may word it otherwise. A bare number says nothing.
    named = {f"{transcript.task}\t" for transcript in transcripts if not transcript.task.isdecimal()}
    return sorted(named.union(*known))


def of_tasks(tasks: Iterable[Task]) -> list[str]:
    known = (_of_messages(t.id, t.messages) if t.messages else _known_as(t.id, texts_of(t), t.content) for t in tasks)
    return [key for keys in known for key in keys]


def of_pairs(pairs: Iterable[Pair]) -> list[str]:
    return [key for pair in pairs for key in _known_as(pair.id, [pair.positive, pair.negative], pair.content)]


def of_material(path: Path) -> list[str]:
    """An author's recipe may read a file as anything, so whatever it can be read as is used up."""
    found: list[str] = []
    with suppress(BadInput):
        found += of_tasks(read_tasks(path))
    with suppress(BadInput):
        found += of_transcripts(read_transcripts(path))
    with suppress(BadInput):
        found += of_pairs(read_pairs(path))
    return found
