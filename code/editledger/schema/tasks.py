"""How a file of tasks is read, put to the model and marked."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from editledger.schema.fields import FUNCTION, SHARED_CODE, Settings, written_as

SCORERS = (
    "contains",
    "closed-contains",
    "exact",
    "number",
    "letter",
    "contains-all",
    "contains-none",
    "matches",
    "matches-none",
)
CLOSED = "closed"
"""Stands for the scorer that the file's answers call for, with `closed-contains` in place of `contains`."""
_OWN = f"({SHARED_CODE})?{FUNCTION}"
BEHAVIOURS = {
    "generation": ("tokens", "closed", "correct", "cap_hit"),
    "choice": ("margin", "logp"),
    "text": ("logp", "loss", "tokens"),
    "outside": ("errors",),
}
"""What the rows of each kind of task carry."""
RESERVED = frozenset({"solved", "gain"}.union(*BEHAVIOURS.values()))
ShapeName = Literal[
    "plain",
    "questions",
    "worked",
    "lettered",
    "arc",
    "big-bench",
    "hellaswag",
    "winogrande",
    "text",
    "facts",
    "efficacy",
    "paraphrases",
    "neighbours",
]
Column = Literal[
    "id", "group", "prompt", "context", "messages", "answers", "choices", "correct", "good", "bad", "continuation"
]
Phrase = Annotated[str, Field(min_length=1)]


class TaskSettings(Settings):
    """The keys that every table with `tasks` shares."""

    shape_of_facts: ClassVar[ShapeName] = "facts"
    """What is asked of a facts file, unless `shape` says."""

    shape: ShapeName | None = None
    """How a row becomes a task. The freeze finds it from the file's columns."""
    columns: dict[Column, Phrase] = {}
    """The file's own name for a column, as in { prompt = "Question" }. A dot reaches into an object."""
    answers: list[Phrase] = []
    """For generation tasks that have none of their own, such as phrases that no reply may hold."""
    scorer: Annotated[
        str, written_as(_OWN, "a built-in scorer, or your own as scorer.py:score", (*SCORERS, CLOSED))
    ] = "contains"
    """If left out, the freeze takes `number` or `letter` where the file's answers call for it."""
    max_tokens: int = Field(64, ge=1)
    chat: bool = True
    """Wrap prompts in the chat template, where the base has one. Choice and text tasks are always raw text."""
    temperature: float = Field(0, ge=0)
    samples: int = Field(1, ge=1, le=1000)
    seed: int = 0
