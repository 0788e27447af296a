"""What `editledger tasks` says of a file."""

from dataclasses import dataclass

from editledger.formats.messages import Message


@dataclass(frozen=True)
class ReadTask:
    """One task as it would be put to a model. What its kind does not have is None."""

    id: str
    prompt: str | None = None
    messages: tuple[Message, ...] | None = None
    answers: tuple[str, ...] | None = None
    choices: tuple[str, ...] | None = None
    correct: int | None = None
    continuation: str | None = None
    reply: str | None = None
    solved: float | None = None
    """True or false, or an author's partial score."""


@dataclass(frozen=True)
class TaskFile:
    """What a freeze would make of a task file."""

    file: str
    kind: str
    count: int
    shape: str
    columns: dict[str, str]
    scorer: str | None
    """None where no reply is marked, as for choices."""
    remarks: list[str]
    tasks: list[ReadTask]
    solved: float | None = None
    """How many of the given replies solve their tasks."""
