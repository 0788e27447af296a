"""A protocol's patterns, found in tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from editledger.errors import BadInput
from editledger.models.stored import Array
from editledger.models.tokens import Call, Ids, Tokens
from editledger.record.files import sha256
from editledger.schema.protocol import Kind, Pattern, Protocol, Token


def split_of(task: str) -> str:
    """By task, never by call: a task's calls share too much to check one another."""
    return "check" if int(sha256(task.encode())[:8], 16) % 4 == 0 else "fit"


@dataclass(frozen=True, eq=False)
class Point:
    call: Call
    position: int
    kind: str = ""
    depth: int = 0

    @property
    def token(self) -> int:
        return self.call.tokens[self.position]


def by_call(points: Iterable[Point]) -> tuple[list[Ids], list[list[int]]]:
    """Sequences and positions for the engine, in the points' order."""
    sequences: list[Ids] = []
    positions: list[list[int]] = []
    for point in points:
        if not sequences or sequences[-1] is not point.call.tokens:
            sequences.append(point.call.tokens)
            positions.append([])
        positions[-1].append(point.position)
    return sequences, positions


def spaced(values: Array, most: int | None) -> Array:
    return (
        values if most is None or len(values) <= most else values[(2 * np.arange(most) + 1) * len(values) // (2 * most)]
    )


class Reader:
    """A protocol in one tokenizer's ids."""

    def __init__(self, protocol: Protocol, tokens: Tokens) -> None:
        self.protocol, self._tokens = protocol, tokens
        self._encoded: dict[str, Ids] = {}

    def _ids(self, token: Token) -> Ids:
        if isinstance(token, str) and token not in self._encoded:
            self._encoded[token] = self._tokens.encode([token])[0]
        if isinstance(token, int) and not 0 <= token < self._tokens.vocabulary:
            raise BadInput(
                f"The protocol names the token {token}, but this base's ids end at {self._tokens.vocabulary - 1}."
            )
        return [token] if isinstance(token, int) else self._encoded[token]

    def token(self, token: Token) -> int:
        if len(ids := self._ids(token)) != 1:
            raise BadInput(f"The protocol needs {token!r} to be one token, but this base reads it as {ids}.")
        return ids[0]

    def _ends(self, pattern: Pattern, tokens: Array) -> tuple[Array, int]:
        """Whether the pattern ends at each token, and its length."""
        places: list[Ids] = []
        for part in pattern:
            places += [[self.token(t) for t in part]] if isinstance(part, list) else [[t] for t in self._ids(part)]
        ends = np.ones(len(tokens), bool)
        for back, choices in enumerate(reversed(places)):
            ends &= np.pad(np.isin(tokens, choices), (back, 0))[: len(tokens)]
        return ends, len(places)

    def _begins_after(self, pattern: Pattern, tokens: Array) -> Array:
        ends, length = self._ends(pattern, tokens)
        return np.pad(ends, (0, length))[length:]

    def depths(self, span: str, tokens: Array, start: int) -> Array:
        """For each token, how far it lies past the span's opening, or -1 outside. The closing is outside."""
        index = np.arange(len(tokens))
        if span not in self.protocol.span:
            return np.maximum(index - (start - 1), -1)
        opens, length = self._ends(self.protocol.span[span].open, tokens)
        opens[: max(0, start - length - 2)] = False  # a template may open the span just before the reply
        if outer := self.protocol.span[span].within:
            opens &= self.depths(outer, tokens, start) >= 0
        closes = np.pad(self._begins_after(self.protocol.span[span].close, tokens), (1, 0))[:-1]
        opened, closed = (np.maximum.accumulate(np.where(marks, index, -1)) for marks in (opens, closes))
        return np.where((opened >= 0) & (opened >= closed), index - opened, -1)

    def points(self, calls: Sequence[Call]) -> list[Point]:
        found = []
        for call in calls:
            tokens = np.array(call.tokens)
            depths = np.maximum(self.depths(self.protocol.depth, tokens, call.start), 0)
            positions: dict[str, Array] = {}
            for name, kind in self.protocol.kind.items():
                positions[name] = self._positions(kind, tokens, call.start, positions)
                found += [Point(call, int(at), name, int(depths[at])) for at in positions[name]]
            target, foil = (positions.get(name or "", ()) for name in (self.protocol.target, self.protocol.foil))
            if np.isin(target, foil).any():
                raise BadInput(
                    f"In task {call.task}, one position is both the protocol's target and its foil. "
                    "Check the spelling of the tokens in their patterns."
                )
        return found

    def _positions(self, kind: Kind, tokens: Array, start: int, earlier: dict[str, Array]) -> Array:
        chosen = self._ends(kind.at, tokens)[0] & self._begins_after(kind.next, tokens)
        if kind.not_next:
            chosen &= ~self._begins_after(kind.not_next, tokens)
        if kind.inside or kind.beyond is not None:
            least = 0 if kind.beyond is None else kind.beyond + 1
            chosen &= self.depths(kind.inside or "reply", tokens, start) >= least
        if kind.same_token_as:
            chosen &= np.isin(tokens, tokens[earlier[kind.same_token_as]])
        last = min(start, len(tokens) - 1) if kind.start else len(tokens) - 1
        return spaced(start - 1 + np.flatnonzero(chosen[start - 1 : last]), kind.limit)

    def counts(self, prompt: Ids, reply: Ids) -> dict[str, int]:
        found = {}
        for name, count in self.protocol.count.items():
            if count.pattern:
                found[name] = sum(1 for _ in count.pattern.finditer(self._tokens.decode(reply)))
            elif count.span:
                found[name] = int(
                    (self.depths(count.span, np.array(prompt + reply), len(prompt))[len(prompt) :] > count.beyond).sum()
                )
        return found
