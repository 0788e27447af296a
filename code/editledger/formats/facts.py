"""Facts to be written into a model, from CounterFact's and zsRE's files or a plain table, and the tasks they pose."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from editledger.errors import BadInput
from editledger.formats.content import fingerprint, squeeze
from editledger.formats.rows import FirstSeen, Row, shown
from editledger.formats.tables import read_rows

KINDS = {
    "facts": ("efficacy", "paraphrase"),
    "efficacy": ("efficacy",),
    "paraphrases": ("paraphrase",),
    "neighbours": ("neighbour",),
}
"""For each shape in which a facts file can be asked, the kinds of its tasks."""
_NEIGHBOURS = "neighbours", "neighbors", "neighbour", "neighbor"


@dataclass(frozen=True)
class Fact:
    """A prompt about a subject, and how it is to be continued."""

    id: str
    prompt: str
    subject: str
    subject_end: int
    """The subject's last mention in the prompt ends before this character."""
    target: str
    old: str | None
    """The answer that the target should displace."""
    paraphrases: tuple[str, ...]
    neighbours: tuple[tuple[str, str], ...]
    """Prompts about other subjects, each with the answer that it must keep."""
    row: Row


def holds_facts(row: Row) -> bool:
    """Many task files have a `subject`, so that alone says nothing."""
    return bool(row.first("requested_rewrite") or row.first("target_new") or (row.first("src") and row.first("alt")))


def read_facts(path: Path) -> list[Fact]:
    return facts_in(read_rows(path, ("prompt", "subject", "target_new", "src", "alt")))


def facts_in(rows: Iterable[Row]) -> list[Fact]:
    """A fact that is stated twice is kept twice, with the paraphrases of each."""
    facts = []
    ids = FirstSeen("id")
    by_prompt: dict[str, Fact] = {}
    for row in rows:
        fact = _fact(_flat(row))
        earlier = by_prompt.setdefault(squeeze(fact.prompt), fact)
        if earlier.target != fact.target:
            raise BadInput(
                f"{row.where}: {shown(fact.prompt)} is to go on with {shown(fact.target)}, but on {earlier.row.place} "
                f"with {shown(earlier.target)}. The two facts contradict each other: remove one."
            )
        if earlier is fact or row.first("id", "case_id"):
            ids.add(fact.id, row)
        facts.append(fact)
    return facts


def _flat(row: Row) -> Row:
    """CounterFact keeps the fact itself in an object, and some of its descendants in a list of one."""
    inner = row.parsed("requested_rewrite")
    if inner is None:
        return row
    if isinstance(inner, list) and len(inner) == 1:
        [inner] = inner
    if not isinstance(inner, dict):
        raise row.error("requested_rewrite", "must hold one fact. Give each fact its own row.")
    return row.with_cells({key: own.get("str") if isinstance(own, dict) else own for key, own in inner.items()})


def _fact(row: Row) -> Fact:
    subject = row.required("subject").strip()
    template = row.required(row.first("prompt", "src") or "prompt").strip()
    target = row.required(row.first("target_new", "alt") or "target_new").strip()
    prompt = template.replace("{}", subject)
    mentions = list(re.finditer(rf"(?<!\w){re.escape(subject)}(?!\w)", prompt))
    mentions = mentions or list(re.finditer(re.escape(subject), prompt))  # some scripts have no spaces
    if not mentions:
        raise row.error(
            "subject", f"{shown(subject)} is not in the prompt {shown(prompt)}. Spell it alike, or put {{}} there."
        )
    answers = _texts(row, "target_true", "ground_truth", "foil", "answers", "pred")
    old = next((answer for answer in answers if answer != target), None)
    paraphrases = _texts(row, "paraphrases", "paraphrase", "paraphrase_prompts", "rephrase_prompt", "rephrase")
    return Fact(
        id=row.label("id", "case_id") or fingerprint(squeeze(prompt)),
        prompt=prompt,
        subject=subject,
        subject_end=mentions[-1].end(),
        target=target,
        old=old,
        paraphrases=tuple(text.replace("{}", subject) for text in paraphrases),
        neighbours=_neighbours(row, old),
        row=row,
    )


def _texts(row: Row, *columns: str) -> list[str]:
    return [text.strip() for column in columns for text in row.texts(column) if text.strip()]


def _neighbours(row: Row, old: str | None) -> tuple[tuple[str, str], ...]:
    prompts = _texts(row, *_NEIGHBOURS, "neighborhood_prompts", "locality_prompt", "loc")
    answers = _texts(row, "neighbour_answers", "neighbor_answers", "locality_ground_truth", "loc_ans") or (
        [old] if old else []
    )
    if len(answers) == 1:
        answers *= len(prompts)
    if len(answers) != len(prompts):
        raise row.error("neighbour_answers", f"needs one answer for all {len(prompts)} neighbours, or one for each.")
    return tuple(zip(prompts, answers, strict=True))


def as_task_rows(rows: Sequence[Row], shape: str) -> list[Row]:
    """Choices between the wanted answer and its rival. If a fact has no old answer, the targets alone are scored."""
    facts = facts_in(rows)
    as_choices = shape == "neighbours" or all(fact.old for fact in facts)
    found = []
    for fact in facts:
        for name, kind, prompt, wanted, rival in _questions(fact):
            if kind in KINDS[shape] and wanted != rival:
                cells = {"id": f"{fact.id}/{name}", "group": fact.id, "kind": kind, "prompt": prompt}
                asked = {"choices": [wanted, rival], "correct": 0} if as_choices else {"continuation": wanted}
                found.append(Row(fact.row.path, fact.row.line, cells | asked, typed=True, unit=fact.row.unit))
    if not found:
        raise BadInput(f"No fact in {rows[0].path} has {shape}. Add a column `{shape}`, or ask for another `shape`.")
    return found


def _questions(fact: Fact) -> Iterator[tuple[str, str, str, str, str | None]]:
    """Each one's name, kind, prompt, wanted answer and rival."""
    yield "efficacy", "efficacy", fact.prompt, fact.target, fact.old
    for prompt in fact.paraphrases:
        if squeeze(prompt) != squeeze(fact.prompt):
            yield f"paraphrase-{_short(prompt)}", "paraphrase", prompt, fact.target, fact.old
    for prompt, answer in fact.neighbours:
        yield f"neighbour-{_short(prompt)}", "neighbour", prompt, answer, fact.target


def _short(prompt: str) -> str:
    """A name that stays the same when more prompts are added."""
    return fingerprint(squeeze(prompt))[:8]
