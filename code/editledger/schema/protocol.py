"""A protocol file: what the tokens of one chat format mean.

A position is a token of a call, at which the model predicts the next token of its reply.
"""

import re
from typing import Annotated, Self

from pydantic import Field, model_validator

from editledger.errors import suggest
from editledger.schema.fields import Settings, Word
from editledger.schema.tasks import RESERVED

Token = int | Annotated[str, Field(min_length=1)]
"""An id, or text that is one token."""
Tokens = Annotated[list[Token], Field(min_length=1)]
Pattern = Annotated[list[Token | Tokens], Field(min_length=1)]
"""Tokens in a row. An inner list gives alternatives for one place."""


class TokenSpan(Settings):
    """The tokens from the end of an opening to just before its close."""

    open: Pattern
    close: Pattern
    within: str | None = None
    """An earlier span, outside which no opening counts."""


class Kind(Settings):
    """Positions that meet every condition given."""

    at: Pattern = []
    """The tokens up to and including the position."""
    next: Pattern = []
    not_next: Pattern = []
    start: bool = False
    """Only where the reply's first token is predicted."""
    inside: str | None = None
    beyond: int | None = Field(None, ge=0)
    """Only deeper than this in the span of `inside`, whose opening's last token has depth 0."""
    same_token_as: str | None = None
    """Only at a token on which an earlier kind also stands in this call."""
    limit: int | None = Field(None, ge=1)
    """At most so many in a call, evenly spaced."""


class Count(Settings):
    """Counted in each reply: matches of a regular expression, or a span's tokens beyond a depth."""

    pattern: re.Pattern[str] | None = None
    span: str | None = None
    beyond: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.pattern) == bool(self.span):
            raise ValueError("A count has either `pattern` or `span`.")
        return self


class Protocol(Settings):
    target: str | None = None
    """The kind that the edit means to move."""
    foil: str | None = None
    """The kind that looks the same, where the text went on."""
    watch: Token | None = None
    depth: str = "reply"
    """Depth counts tokens from the start of this span."""
    bands: list[int] = []
    """Depths at which a new band begins."""
    span: dict[Word, TokenSpan] = {}
    kind: dict[Word, Kind] = {"reply": Kind()}
    group: dict[Word, Tokens] = {}
    margin: dict[Word, tuple[Token, Token]] = {}
    count: dict[Word, Count] = {}

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        kinds = list(self.kind)
        spans = [self.depth, *(k.inside for k in self.kind.values()), *(c.span for c in self.count.values())]
        uses = [(name, "span", ["reply", *self.span]) for name in spans]
        uses += [(name, "kind", kinds) for name in (self.target, self.foil)]
        uses += [(k.same_token_as, "earlier kind", kinds[:i]) for i, k in enumerate(self.kind.values())]
        uses += [(s.within, "earlier span", list(self.span)[:i]) for i, s in enumerate(self.span.values())]
        for name, what, known in uses:
            if name is not None and name not in known:
                raise ValueError(f"There is no {what} named {name!r}. {suggest(name, known)}")
        if self.foil and self.foil == self.target:
            raise ValueError("`target` and `foil` must be different kinds.")
        if taken := {"all", "text"} & set(kinds):
            raise ValueError(f"The pre-test has its own row named {min(taken)!r}. Rename the kind.")
        if taken := set(RESERVED) & set(self.count):
            raise ValueError(f"{min(taken)!r} is measured already. Give the count another name.")
        return self
