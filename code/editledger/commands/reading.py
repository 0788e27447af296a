"""show, list and verify. None of them runs an entry's code or imports torch, and `list` imports little else."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from editledger.errors import BadInput, some
from editledger.experiments.programme import Programme
from editledger.record.audit import audit_links, changes, heads
from editledger.record.events import Build, Result
from editledger.record.held_out import HeldOut
from editledger.record.log import Ledger, Record, records
from editledger.record.policy import with_policy
from editledger.record.status import Status
from editledger.record.workspace import Where, Workspace

if TYPE_CHECKING:
    from editledger.record.view import View


@dataclass(frozen=True)
class Verification:
    """What `verify` found."""

    ok: bool
    problems: list[str]
    warnings: list[str]
    """What is recorded truly, but blocks a promotion or a rebuild."""
    entries: int
    events: int
    head: str
    """A digest of the whole ledger. Kept elsewhere, it later proves that nothing up to now was dropped."""


def list_entries(*, workspace: Where = ".") -> list[Status]:
    """Every entry's state and verdict, as recorded."""
    programme = Programme.whole(Workspace.find(workspace))
    return [programme.status(record) for record in programme.ledger.values()]


def show(entry: str, *, workspace: Where = ".") -> "View":
    """All that is known of an entry. Its files are checked against their hashes."""
    from editledger.experiments.views import view

    place = Workspace.find(workspace)
    record = Record(place, place.entry_name(entry))
    return view(record, changes(record))


def verify(*, head: str | None = None, workspace: Where = ".") -> Verification:
    """Check every hash and link, and recompute every verdict from its raw observations."""
    from editledger.experiments.auditing import audit_entry

    if head is not None and len(head) < 16:
        raise BadInput("Give at least the first 16 digits of the head.")
    place = Workspace.find(workspace)
    ledger = records(place)
    whole = with_policy(place, ledger)
    problems = [problem for record in whole.values() for problem in audit_entry(record)]
    problems += [problem for found in audit_links(whole).values() for problem in found]
    digests = heads(whole)
    if head and not any(digest.startswith(head.lower()) for digest in digests):
        problems.append(f"the ledger has never had the head {head}: events up to it were dropped, changed or merged in")
    warnings = [] if problems else [*_lost_sources(ledger), *_double_uses(ledger)]
    events = sum(len(record.events) for record in whole.values())
    return Verification(not problems, list(dict.fromkeys(problems)), warnings, len(ledger), events, digests[-1])


def _lost_sources(ledger: Ledger) -> list[str]:
    """A given update is pinned by hash and not copied, so it can go missing."""
    warnings = []
    for name, record in ledger.items():
        freeze = record.freeze
        if freeze and freeze.build and not freeze.fit:
            sources = record.by_hash(Build, freeze.build).sources
            differences = (record.workspace.differs(path, digest) for path, digest in sources.items())
            warnings += [f"{name} cannot be rebuilt: {found}" for found in differences if found]
    return warnings


def _double_uses(ledger: Ledger) -> list[str]:
    confirmed = [name for name, record in ledger.items() if any(r.verdict == "confirmed" for r in record.all(Result))]
    if not confirmed:
        return []
    held_out = HeldOut(ledger)
    used = {name: [task.id for task in held_out.double_use(name)] for name in confirmed}
    return [
        f"{name} was confirmed on tasks that were no longer fresh: {some(ids)}" for name, ids in used.items() if ids
    ]
