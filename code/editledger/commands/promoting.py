"""promote: make a confirmed edit the next generation of its base."""

from dataclasses import dataclass

from editledger.errors import BadInput, CheckFailed, some
from editledger.experiments.auditing import audit_entry
from editledger.record.audit import audit_links
from editledger.record.champions import champions_of, current_generation
from editledger.record.events import Promotion
from editledger.record.held_out import HeldOut
from editledger.record.log import Ledger, records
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
            _require_earned(ledger, name)
            freeze = record.frozen
            beneath = [event for champion in freeze.champions[-1:] for event in ledger[champion].all(Promotion)]
            record.append(Promotion(base=freeze.base["sha256"], generation=len(freeze.champions) + 1), depends=beneath)
    return Promoted(name, record.all(Promotion)[0].generation)


def _require_earned(ledger: Ledger, name: str) -> None:
    record = ledger[name]
    where = progress(record)
    if record.withdrawn or where.verdict != "confirmed":
        found = "withdrawn" if record.withdrawn else where.verdict or where.state
        raise BadInput(f"Only a confirmed edit can be promoted, and {name} is {found}.")
    if "retrospective" in where.labels:
        raise BadInput(f"Outcomes of {name} predate its freeze, so they promote nothing.")
    problems = audit_entry(record) + audit_links(ledger).get(name, [])
    if problems:
        raise CheckFailed(f"{name} does not verify: {problems[0]}.")
    used = HeldOut(ledger).double_use(name)
    if used:
        raise CheckFailed(f"{name} was confirmed on tasks that were no longer fresh: {some(t.id for t in used)}.")

    freeze = record.frozen
    latest = current_generation(ledger, freeze.base["sha256"])
    reigning = champions_of(ledger, freeze.base["sha256"], latest)
    if len(freeze.champions) != latest or reigning != freeze.champions[-1:]:
        raise BadInput(
            f"{name} was measured on generation {len(freeze.champions)}, but the champion is now "
            f"{some(reigning) or 'the unedited base'} (generation {latest}). "
            f"Try it there: `editledger new NAME --from {name}`."
        )
