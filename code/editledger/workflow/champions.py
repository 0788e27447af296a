"""promote: make a confirmed edit the next generation of its base."""

from dataclasses import dataclass

from editledger.errors import BadInput, CheckFailed, some
from editledger.record.events import records
from editledger.record.workspace import Where, Workspace
from editledger.verdicts.audit import audit_entry, audit_links
from editledger.verdicts.exposure import Exposure
from editledger.verdicts.standing import current_generation, promotions, standing


@dataclass(frozen=True)
class Promoted:
    name: str
    generation: int


def promote(entry: str, *, workspace: Where = ".") -> Promoted:
    """Later entries that name its generation are fitted on it, stack on it, and are measured against it."""
    place = Workspace.find(workspace)
    name = place.entry_name(entry)
    with place.lock():
        ledger = records(place)
        record, where = ledger[name], standing(ledger[name])
        if where.state == "champion":
            return Promoted(name, record.all("promote")[0].data["generation"])
        if where.state == "withdrawn" or where.verdict != "confirmed":
            found = "withdrawn" if where.state == "withdrawn" else where.verdict or where.state
            raise BadInput(f"Only a confirmed edit can be promoted, and {name} is {found}.")
        if "retrospective" in where.labels:
            raise BadInput(f"Outcomes of {name} predate its freeze, so they promote nothing.")
        if problems := audit_entry(record) + audit_links(ledger).get(name, []):
            raise CheckFailed(f"{name} does not verify: {problems[0]}.")
        if used := Exposure(ledger).double_use(name):
            raise CheckFailed(f"{name} was confirmed on tasks that were no longer fresh: {some(t.id for t in used)}.")

        frozen = record.all("freeze")[0].data
        base, measured_on = frozen["base"]["sha256"], len(frozen["champions"])
        latest = current_generation(ledger.values(), base)
        reigning = [event.entry for event in promotions(ledger.values()).get((base, latest), [])]
        if measured_on != latest or reigning != frozen["champions"][-1:]:
            raise BadInput(
                f"{name} was measured on generation {measured_on}, but the champion is now "
                f"{some(reigning) or 'the unedited base'} (generation {latest}). "
                f"Try it there: `editledger new NAME --from {name}`."
            )
        beneath = [event for parent in reigning for event in ledger[parent].all("promote")]
        record.append("promote", {"base": base, "generation": latest + 1}, depends=beneath)
    return Promoted(name, latest + 1)
