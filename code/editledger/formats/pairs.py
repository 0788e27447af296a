"""Contrast pairs: two texts that differ in what an edit should move."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from editledger.formats.rows import FirstSeen
from editledger.formats.tables import read_rows
from editledger.formats.tasks import Task


@dataclass(frozen=True)
class Pair:
    id: str = ""
    positive: str = ""
    negative: str = ""

    @cached_property
    def content(self) -> str:
        """That of a choice task between the same two texts, so that fitting on one uses up the other."""
        return Task(choices=(self.positive, self.negative)).content


def read_pairs(path: Path) -> list[Pair]:
    pairs = []
    ids = FirstSeen("id")
    for row in read_rows(path, ("id", "positive", "negative")):
        pair = Pair(positive=row.required("positive"), negative=row.required("negative"))
        if pair.positive == pair.negative:
            raise row.error("positive", "and `negative` are the same text. Change one, or remove the row.")
        name = row.label("id") or pair.content
        ids.add(name, row, pair.content)
        pairs.append(replace(pair, id=name))
    return pairs
