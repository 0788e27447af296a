"""status and policy: the programme in one screen, and its terms."""

import json
from dataclasses import dataclass

from editledger.errors import LedgerError
from editledger.experiments.programme import Programme
from editledger.experiments.waiting import waiting
from editledger.record.events import PolicyChange, Promotion
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.overview import Pool
from editledger.record.policy import last_recorded
from editledger.record.runs import results
from editledger.record.status import Status, model_of
from editledger.record.workspace import Where, Workspace

_TITLE_BYTES = 48
"""With it, a hundred entries take under 20 KB of an agent's context."""


@dataclass(frozen=True)
class Title:
    """A champion, reigning or not."""

    model: str
    generation: int
    entry: str
    doubts: list[str]


@dataclass(frozen=True)
class Tried:
    """One entry's line."""

    name: str
    title: str
    result: str
    """Its verdict or state, and its gain."""
    nearest: str | None
    """Its closest near-duplicate, or else the entry that it builds on."""


@dataclass(frozen=True)
class Survey:
    """What an author should know before writing the next entry."""

    policy: Json
    champions: list[Title]
    """The last of each model reigns."""
    queue: dict[str, list[str]]
    """By stage, or under `promote`, `stale` and `blocked`, the entries that wait."""
    pools: list[Pool]
    tried: list[Tried]


def status(*, workspace: Where = ".") -> Survey:
    """The policy, the champions, the queue, the fresh tasks, and a line for each entry."""
    programme = Programme.whole(Workspace.find(workspace))
    ledger = programme.ledger
    statuses = {name: programme.status(record) for name, record in ledger.items()}
    queue: dict[str, list[str]] = {}
    for line in waiting(programme, list(statuses.values())):
        place = line.stage or "promote"
        if line.reason:
            place = "stale" if programme.stale(ledger[line.entry]) else "blocked"
        queue.setdefault(place, []).append(line.entry)
    champions = [event for _, events in sorted(programme.promotions.items()) for event in events]
    return Survey(
        policy=_terms_in_force(programme),
        champions=[_title(ledger[event.header.entry], event, statuses) for event in champions],
        queue=queue,
        pools=programme.pools(),
        tried=[_tried(ledger[name], own) for name, own in statuses.items()],
    )


def policy(*, workspace: Where = ".") -> Json:
    """Check policy.toml, and put it on record with the hashes of the files that it names."""
    from editledger.experiments.edit.policy import checked_policy

    return _brief(checked_policy(Workspace.find(workspace)))


def _terms_in_force(programme: Programme) -> Json:
    try:
        return _brief(programme.policy)
    except LedgerError as error:
        return _brief(last_recorded(programme.workspace)) | {"error": str(error)}


def _brief(change: PolicyChange) -> Json:
    terms = {key: getattr(change, key) for key in ("file", "sets", "placebos", "accept", "allow", "batch", "promote")}
    return terms | {"guardrails": [name.split()[1] for name in change.terms if name.startswith("guardrail ")]}


def _title(record: Record, promotion: Promotion, statuses: dict[str, Status]) -> Title:
    return Title(model_of(record.frozen.entry), promotion.generation, record.name, statuses[record.name].doubts)


def _tried(record: Record, own: Status) -> Tried:
    words = [own.state if own.state in ("champion", "withdrawn") else own.verdict or own.state]
    for result in list(results(record).values())[-1:]:
        if "gain" in result.measures:
            words.append(f"{result.measures['gain']['value']:+.3g}/{result.measures['tasks']['value']:g}")
    if own.doubts:
        words.append("undermined")
    return Tried(own.name, _short(own.title), " ".join(words), _nearest(record))


def _short(title: str) -> str:
    kept = title[:_TITLE_BYTES]
    while len(json.dumps(kept)) - 2 > _TITLE_BYTES:
        kept = kept[:-1]
    return title if kept == title else f"{kept[:-3]}..."


def _nearest(record: Record) -> str | None:
    freeze = record.freeze
    if not freeze:
        return None
    if freeze.near_duplicates:
        return max(freeze.near_duplicates, key=lambda near: near["cosine"])["entry"]
    return next((parent for parent in freeze.parents if parent not in freeze.champions), None)
