"""The [base] table: the model, and how text is put to it."""

import datetime
from pathlib import PurePosixPath, PureWindowsPath
from typing import Literal

from pydantic import Field, JsonValue

from editledger.schema.fields import Settings


class Base(Settings):
    model: str = Field(min_length=1)
    """A hub name or a folder."""
    revision: str | None = None
    """Pinned at the freeze."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    quantize: Literal["nf4"] | None = None
    generation: int = Field(0, ge=0)
    """The champion that the entry stacks on. 0 is the unedited base."""
    template: dict[str, JsonValue] = {}
    """Options for the chat template, such as enable_thinking."""
    date: datetime.date | None = None
    """The day that a chat template prints. The freeze fixes it."""
    bos: bool = True
    """Start raw text with the tokenizer's BOS, if it has one."""


def shareable(model: str) -> str:
    """A model's name as the record may have it: of an absolute path, only the last part."""
    absolute = model.startswith("~") or PurePosixPath(model).is_absolute() or PureWindowsPath(model).is_absolute()
    return PureWindowsPath(model).name if absolute else model
