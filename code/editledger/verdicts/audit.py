"""Everything that `verify` checks. No entry's code runs, and no model is read."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from editledger.errors import LedgerError
from editledger.record.events import Event, Record
from editledger.record.files import sha256
from editledger.verdicts.runs import recomputed
from editledger.verdicts.standing import promotions


def changes(record: Record) -> list[str]:
    """Damaged or lost events, and files that no longer match their hashes."""
    problems = list(record.damage)
    known = {event.hash for event in record.events}
    if not problems:  # a damaged event is already named, and would be missed by its child
        for event in record.events:
            problems += [
                f"{event.path} follows the event {p[:16]}, which is gone" for p in event.parents if p not in known
            ]
    files = {(path, digest) for event in record.events for path, digest in event.files.items()}
    problems += [found for path, digest in sorted(files) if (found := record.workspace.differs(path, digest))]
    return problems


def audit_entry(record: Record) -> list[str]:
    problems = changes(record) or [found for event in record.events if (found := _misjudged(record, event))]
    return problems if record.last("withdraw") else problems + _rivals(record)


def _rivals(record: Record) -> list[str]:
    """What only a merge can bring, and withdrawing the entry settles."""
    problems = []
    if len(freezes := record.all("freeze")) > 1:
        problems.append(f"{record.name} has rival freezes: {' and '.join(event.path for event in freezes)}")
    for stage in {event.data["stage"] for event in record.all("start")}:
        invalid = {event.data["run"] for event in record.all("error", invalid=True)}
        runs = [e for e in record.all("start", stage=stage, replicate=False) if e.hash not in invalid]
        if len(runs) > 1:
            problems.append(f"{record.name} has rival runs of its {stage}: {' and '.join(e.path for e in runs)}")
    shards = Counter(
        (e.data["run"], e.data.get("shard", e.data.get("arm"))) for e in record.events if e.kind in ("shard", "import")
    )
    if any(count > 1 for count in shards.values()):
        problems.append(f"{record.name} has rival runs: part of one was recorded twice in {record.folder}/record")
    return problems


def audit_links(records: Mapping[str, Record]) -> dict[str, list[str]]:
    """By entry: what only the ledger as a whole can show."""
    problems: dict[str, list[str]] = {}
    known = {event.hash for record in records.values() for event in record.events}
    for record in records.values():
        for event in record.events:
            for digest, owner in event.depends.items():
                if digest not in known and not (owner in records and records[owner].damage):
                    found = f"{event.path} names the event {digest[:16]} of ledger/{owner}, which is gone"
                    problems.setdefault(record.name, []).append(found)
    for (_, generation), events in promotions(records.values()).items():
        for event in events if len(events) > 1 else ():
            rivals = " and ".join(rival.entry for rival in events)
            found = f"conflict: {rivals} are rival promotions to generation {generation}; withdraw all but one"
            problems.setdefault(event.entry, []).append(found)
    return problems


def heads(records: Mapping[str, Record]) -> list[str]:
    """The ledger's digest after each event in time order. The last one covers them all."""
    events = sorted((event.time, event.hash) for record in records.values() for event in record.events)
    return list(
        accumulate((digest for _, digest in events), lambda a, b: sha256((a + b).encode()), initial=sha256(b""))
    )


def _misjudged(record: Record, event: Event) -> str | None:
    if event.kind not in ("result", "pretest"):
        return None
    try:
        again = recomputed(record, event) or {}
    except (LedgerError, KeyError, TypeError, ValueError) as error:
        return f"{event.path} cannot be recomputed from its observations: {error}"
    for part in ("verdict", "measures", "details", "labels"):
        if not _same(event.data.get(part), again.get(part)):
            return f"{event.path} does not follow from its observations: recomputing gives other {part.rstrip('s')}s"
    return None


def _same(recorded: Any, again: Any) -> bool:
    if recorded == again:
        return True
    if isinstance(recorded, dict) and isinstance(again, dict):
        return recorded.keys() == again.keys() and all(_same(value, again[key]) for key, value in recorded.items())
    if isinstance(recorded, list) and isinstance(again, list):
        return len(recorded) == len(again) and all(map(_same, recorded, again))
    numbers = isinstance(recorded, int | float) and isinstance(again, int | float)
    return numbers and math.isclose(recorded, again, rel_tol=1e-9, abs_tol=1e-12)
