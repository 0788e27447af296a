"""What `verify` checks of the record itself. No entry's code runs, and no model is read."""

import math
from collections import Counter
from itertools import accumulate
from typing import Any

from editledger.errors import LedgerError
from editledger.record.champions import promotions
from editledger.record.events import Event, Failure, Freeze, Import, Placebos, Shard, Start
from editledger.record.files import sha256
from editledger.record.log import Ledger, Record
from editledger.record.runs import ending, starts

UNREADABLE = (LedgerError, LookupError, TypeError, ValueError)
"""What a damaged record can raise. It is for `verify` to report."""


def changes(record: Record) -> list[str]:
    """Damaged or lost events, and files that no longer match their hashes."""
    problems = list(record.damage)
    if not problems:  # a damaged event is already named, and would be missed by its child
        known = {event.hash for event in record.events}
        for event in record.events:
            lost = [parent for parent in event.header.parents if parent not in known]
            problems += [f"{event.path} follows the event {parent[:16]}, which is gone" for parent in lost]
    files = {(path, digest) for event in record.events for path, digest in event.files.items()}
    differences = (record.workspace.differs(path, digest) for path, digest in sorted(files))
    return problems + [found for found in differences if found]


def rivals(record: Record) -> list[str]:
    """What only a merge can bring, and withdrawing the entry settles."""
    if record.withdrawn:
        return []
    problems = []
    freezes = record.all(Freeze)
    if len(freezes) > 1:
        problems.append(f"{record.name} has rival freezes: {_paths(*freezes)}")
    for stage in {start.stage for start in record.all(Start)}:
        valid = [start for start in starts(record, stage) if not isinstance(ending(record, start), Failure)]
        if len(valid) > 1:
            problems.append(f"{record.name} has rival runs of its {stage}: {_paths(*valid)}")
    if len(record.all(Placebos)) > 1:
        problems.append(f"{record.name} has rival placebos: {_paths(*record.all(Placebos))}")
    parts: Counter[object] = Counter((event.run, event.guardrail, event.arm) for event in record.all(Import))
    for shard in record.all(Shard):
        place = shard.run, shard.guardrail, shard.shard
        parts.update([(*place, arm) for arm in shard.arms] if shard.arms else [place])
    if any(count > 1 for count in parts.values()):
        problems.append(f"{record.name} has rival runs: part of one was recorded twice in {record.folder}/record")
    return problems


def _paths(*events: Event) -> str:
    return " and ".join(event.path for event in events)


def audit_links(ledger: Ledger) -> dict[str, list[str]]:
    """By entry: what only the ledger as a whole can show."""
    problems: dict[str, list[str]] = {}
    known = {event.hash for record in ledger.values() for event in record.events}
    damaged = {name for name, record in ledger.items() if record.damage}
    for record in ledger.values():
        for event in record.events:
            for digest, owner in event.header.depends.items():
                if digest not in known and owner not in damaged:
                    found = f"{event.path} names the event {digest[:16]} of ledger/{owner}, which is gone"
                    problems.setdefault(record.name, []).append(found)
    for (_, generation), events in promotions(ledger).items():
        names = [event.header.entry for event in events]
        if len(names) > 1:
            found = (
                f"conflict: {' and '.join(names)} are rival promotions to generation {generation}; withdraw all but one"
            )
            for name in names:
                problems.setdefault(name, []).append(found)
    return problems


def heads(ledger: Ledger) -> list[str]:
    """The ledger's digest after each event in time order. The last one covers them all."""
    events = sorted((event.time, event.hash) for record in ledger.values() for event in record.events)
    digests = (digest for _, digest in events)
    return list(accumulate(digests, lambda head, digest: sha256((head + digest).encode()), initial=sha256(b"")))


def first_difference(recorded: Event, recomputed: Event) -> str | None:
    """The part of a judged event that its observations do not bear out."""
    was, now = recorded.as_json(), recomputed.as_json()
    parts = {"verdict": "verdicts", "measures": "measures", "details": "details", "labels": "labels"}
    return next((words for part, words in parts.items() if not _same(was.get(part), now.get(part))), None)


def _same(recorded: Any, again: Any) -> bool:
    if recorded == again:
        return True
    if isinstance(recorded, dict) and isinstance(again, dict):
        return recorded.keys() == again.keys() and all(_same(value, again[key]) for key, value in recorded.items())
    if isinstance(recorded, list) and isinstance(again, list):
        return len(recorded) == len(again) and all(map(_same, recorded, again))
    numbers = isinstance(recorded, int | float) and isinstance(again, int | float)
    return numbers and math.isclose(recorded, again, rel_tol=1e-9, abs_tol=1e-12)
