"""How a file of tasks is read, put to the model and marked."""

from typing import Annotated

from pydantic import Field

from editledger.schema.fields import FUNCTION, Settings, written_as

SCORERS = ("contains", "closed-contains", "exact", "number")


class TaskSettings(Settings):
    """The keys that every table with `tasks` shares."""

    scorer: Annotated[str, written_as(FUNCTION, "a built-in scorer, or your own as scorer.py:score", SCORERS)] = (
        "contains"
    )
    max_tokens: int = Field(64, ge=1)
    chat: bool = True
    """Wrap prompts in the chat template, where the base has one. Choice tasks are always raw text."""
    temperature: float = Field(0, ge=0)
    samples: int = Field(1, ge=1, le=1000)
    seed: int = 0
