"""promote: make a confirmed edit the next generation of its base."""

from dataclasses import dataclass

from editledger.errors import BadInput, CheckFailed, some
from editledger.experiments.auditing import audit_entry
from editledger.experiments.edit.policy import record_policy
from editledger.experiments.programme import Programme
from editledger.record.audit import audit_links
from editledger.record.events import Event, PolicyChange, Promotion
from editledger.record.held_out import HeldOut
from editledger.record.log import Ledger, Record, records
from editledger.record.policy import with_policy
from editledger.record.promotion import concessions, unearned
from editledger.record.status import progress
from editledger.record.workspace import Where, Workspace


@dataclass(frozen=True)
class Promoted:
    """A champion."""

    name: str
    generation: int


def promote(entry: str, *, workspace: Where = ".") -> Promoted:
    """Later entries that name its generation are fitted on it, stack on it, and are measured against it."""
    place = Workspace.find(workspace)
    name = place.entry_name(entry)
    with place.lock():
        ledger = records(place)
        record = ledger[name]
        if progress(record).state != "champion":
            policy = record_policy(place)
            _require_earned(ledger, record, policy)
            freeze = record.frozen
            promotion = Promotion(
                base=freeze.base["sha256"],
                generation=len(freeze.champions) + 1,
                concessions=concessions(record, policy),
            )
            depends: list[Event] = [event for below in freeze.champions[-1:] for event in ledger[below].all(Promotion)]
            record.append(promotion, depends=[*depends, policy] if policy.hash else depends)
    return Promoted(name, record.all(Promotion)[0].generation)


def _require_earned(ledger: Ledger, record: Record, policy: PolicyChange) -> None:
    name = record.name
    obstacle = unearned(record, policy)
    if obstacle:
        raise BadInput(obstacle)
    problems = audit_entry(record) + audit_links(with_policy(record.workspace, ledger)).get(name, [])
    if problems:
        raise CheckFailed(f"{name} does not verify: {problems[0]}.")
    used = HeldOut(ledger).double_use(name)
    if used:
        raise CheckFailed(f"{name} was confirmed on tasks that were no longer fresh: {some(t.id for t in used)}.")
    stale = Programme(record.workspace, ledger).stale(record)
    if stale:
        raise BadInput(f"{stale} Try it there: `editledger new NAME --from {name}`.")
