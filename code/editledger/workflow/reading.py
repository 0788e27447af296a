"""show, list and verify. None of them runs an entry's code or imports torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from editledger.errors import BadInput, some
from editledger.record.events import Record, records
from editledger.record.workspace import Where, Workspace
from editledger.verdicts.standing import KINDS, Standing, standing

if TYPE_CHECKING:
    from editledger.verdicts.view import View


@dataclass(frozen=True)
class Verification:
    ok: bool
    problems: list[str]
    warnings: list[str]
    """What is recorded truly, but blocks a promotion or a rebuild."""
    entries: int
    events: int
    head: str
    """A digest of the whole ledger. Kept elsewhere, it later proves that nothing up to now was dropped."""


def list_entries(*, workspace: Where = ".") -> list[Standing]:
    """Every entry's state and verdict, as recorded."""
    return [standing(record) for record in records(Workspace.find(workspace), KINDS).values()]


def show(entry: str, *, workspace: Where = ".") -> "View":
    """All that is known of an entry. Its files are checked against their hashes."""
    from editledger.verdicts.audit import changes
    from editledger.verdicts.view import view

    place = Workspace.find(workspace)
    record = Record(place, place.entry_name(entry))
    return view(record, changes(record))


def verify(*, head: str | None = None, workspace: Where = ".") -> Verification:
    """Check every hash and link, and recompute every verdict from its raw observations."""
    from editledger.verdicts.audit import audit_entry, audit_links, heads
    from editledger.verdicts.exposure import Exposure

    if head is not None and len(head) < 16:
        raise BadInput("Give at least the first 16 digits of the head.")
    ledger = records(Workspace.find(workspace))
    problems = [problem for record in ledger.values() for problem in audit_entry(record)]
    problems += [problem for found in audit_links(ledger).values() for problem in found]
    digests = heads(ledger)
    if head and not any(digest.startswith(head.lower()) for digest in digests):
        problems.append(f"the ledger has never had the head {head}: events up to it were dropped, changed or merged in")
    warnings = [
        f"{name} cannot be rebuilt: {found}"
        for name, record in ledger.items()
        if (frozen := record.last("freeze")) and frozen.data["build"] and not frozen.data["fit"] and not problems
        for source in record.by_hash(frozen.data["build"]).data["sources"].items()
        if (found := record.workspace.differs(*source))
    ]
    confirmed = [name for name, record in ledger.items() if record.last("result", verdict="confirmed")]
    if confirmed and not problems:
        seen = Exposure(ledger)
        for name in confirmed:
            if used := seen.double_use(name):
                warnings.append(f"{name} was confirmed on tasks that were no longer fresh: {some(t.id for t in used)}")
    events = sum(len(record.events) for record in ledger.values())
    return Verification(not problems, list(dict.fromkeys(problems)), warnings, len(ledger), events, digests[-1])
