"""NP/Z families: one sentence frame, crossed by the verb's transitivity and the comma."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from editledger.errors import BadInput, suggest
from editledger.formats.content import fingerprint, squeeze
from editledger.formats.rows import FirstSeen, Row, shown
from editledger.formats.tables import read_rows

CONDITIONS = ("optional_no_comma", "optional_comma", "intransitive_no_comma", "intransitive_comma")

_TEMPLATE = ("actor", "other_actor", "optional_verb", "intransitive_verb", "noun_phrase")
_COLUMNS = ("family", "split", *_TEMPLATE, "main_completion", "object_completion", *CONDITIONS)
_LEXICAL = tuple(f"lexical_{condition}" for condition in CONDITIONS)
_JOINERS = {"space": " ", "none": ""}


@dataclass(frozen=True)
class Family:
    name: str = ""
    split: Literal["dev", "test"] = "dev"
    prefixes: dict[str, str] = field(default_factory=dict)  # by condition
    lexical: dict[str, str] = field(default_factory=dict)  # the same, with the other actor
    main: str = ""  # completions follow a prefix directly, so they bring their own space
    object: str = ""

    @cached_property
    def content(self) -> str:
        prefixes = {condition: squeeze(prefix) for condition, prefix in self.prefixes.items()}
        return fingerprint(prefixes, squeeze(self.main), squeeze(self.object))


def read_families(path: Path) -> list[Family]:
    families = []
    names = FirstSeen("family")
    owners: dict[str, Family] = {}
    for row in read_rows(path, _COLUMNS):
        family = _family(row)
        names.add(family.name, row)
        for prefix in (*family.prefixes.values(), *family.lexical.values()):
            owner = owners.setdefault(prefix, family)
            if owner.split != family.split:
                raise row.error(
                    "split",
                    f"is {family.split}, but {prefix!r} is also a prefix of the {owner.split} family on line "
                    f"{names.lines[owner.name]}. Reword one of them, so that the test stays held out.",
                )
        families.append(family)
    if empty := {"dev", "test"} - {family.split for family in families}:
        raise BadInput(
            f"{path}: no family has the `split` {empty.pop()}. "
            "Add some: the block is selected on dev families and judged on test families."
        )
    return families


def _family(row: Row) -> Family:
    name = row.required("family").strip()
    split = _one_of(row, "split", ("dev", "test"))
    joiner = _JOINERS[_one_of(row, "joiner", tuple(_JOINERS))] if row.first("joiner") else " "
    prefixes, lexical = _prefixes(row)
    for columns, texts in (CONDITIONS, prefixes), (_LEXICAL, lexical):
        for i, text in enumerate(texts):
            if text in texts[:i]:
                raise row.error(columns[i], f"equals `{columns[texts.index(text)]}`. Make them differ.")
    main, other = _different(row, "main_completion", "object_completion")
    return Family(
        name=name,
        split="dev" if split == "dev" else "test",
        prefixes=dict(zip(CONDITIONS, prefixes, strict=True)),
        lexical=dict(zip(CONDITIONS, lexical, strict=True)),
        main=joiner + main,
        object=joiner + other,
    )


def _prefixes(row: Row) -> tuple[list[str], list[str]]:
    """The four prefixes with the actor, and with the other actor."""
    if not row.first(*CONDITIONS):
        verbs, noun = _different(row, "optional_verb", "intransitive_verb"), _words(row, "noun_phrase")
        frames = [f"While the {{actor}} {verb}{comma} {noun}" for verb in verbs for comma in ("", ",")]
    else:
        frames = [_words(row, condition) for condition in CONDITIONS]

    if row.first(*_LEXICAL):
        lexical = []
        for condition, column in zip(CONDITIONS, _LEXICAL, strict=True):
            lexical.append(_different(row, condition, column)[1])
            if slotted := [name for name in (condition, column) if "{actor}" in row.required(name)]:
                raise row.error(slotted[0], "has {actor}. Spell the actor out, or empty the lexical columns.")
        return frames, lexical

    for condition, frame in zip(CONDITIONS, frames, strict=True):
        if "{actor}" not in frame:
            raise row.error(condition, f"has no {{actor}}. Mark its place, or add `lexical_{condition}`.")
    actor, other = _different(row, "actor", "other_actor")
    return [f.replace("{actor}", actor) for f in frames], [f.replace("{actor}", other) for f in frames]


def _words(row: Row, column: str) -> str:
    """A stray space would become a token of its own."""
    return squeeze(row.required(column))


def _different(row: Row, first: str, second: str) -> tuple[str, str]:
    one, other = _words(row, first), _words(row, second)
    if one == other:
        raise row.error(first, f"and `{second}` are both {shown(one)}. Change one: the assay contrasts them.")
    return one, other


def _one_of(row: Row, column: str, choices: tuple[str, ...]) -> str:
    if (word := _words(row, column).lower()) not in choices:
        raise row.error(column, f"is {shown(word)}. {suggest(word, choices)}")
    return word
