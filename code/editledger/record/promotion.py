"""What stands between an entry and the title of champion, as far as its own record and the policy can say."""

from editledger.errors import some
from editledger.record.events import Freeze, PolicyChange, Result
from editledger.record.files import sha256_json
from editledger.record.log import Record
from editledger.record.policy import POLICY_FILE
from editledger.record.runs import results, starts
from editledger.record.status import progress


def unearned(record: Record, policy: PolicyChange) -> str | None:
    """Why the policy would not promote it."""
    name, where = record.name, progress(record)
    if record.withdrawn or where.verdict not in policy.accept:
        found = "withdrawn" if record.withdrawn else where.verdict or where.state
        return f"Only a {' or '.join(policy.accept)} edit can be promoted, and {name} is {found}."
    if "retrospective" in where.labels:
        return f"Outcomes of {name} predate its freeze, so they promote nothing."
    outside = outside_terms(name, record.frozen, policy)
    if outside:
        return outside
    for concession in concessions(record, policy):
        if concession not in (*policy.accept, *policy.allow):
            return f"A verdict of {name} is `{concession}`, and {POLICY_FILE} does not allow that."
    failed = failed_replicate(record, policy.accept)
    if failed:
        return f"{name} {failed}."
    for stage in record.frozen.stages:
        repeats = starts(record, stage, replicate=True)
        if repeats and not record.of_run(Result, repeats[-1]):
            return (
                f"A replicate of {name} is unfinished. Finish it: `editledger run {name} --stage {stage} --replicate`."
            )
    return None


def concessions(record: Record, policy: PolicyChange) -> list[str]:
    """Where a finished confirmation falls short of the defaults."""
    result = results(record)["confirm"]
    found = [] if result.verdict == "confirmed" else [result.verdict]
    if "reused" in result.labels:
        found.append("reused")
    # Outcomes from outside could be any at all, in place of those of the policy's own harness or scorer.
    imported = {stage for stage, own in results(record).items() if "imported" in own.labels}
    if any(policy.sets.get(stage) for stage in imported.difference(record.frozen.outside)):
        found.append("imported")
    return found


def failed_replicate(record: Record, accepted: list[str]) -> str | None:
    for result in record.all(Result):
        if result.replicate and result.verdict not in ("advances", *accepted):
            return f"failed a replicate, which was {result.verdict}"
    return None


def outside_terms(name: str, freeze: Freeze, policy: PolicyChange) -> str | None:
    """How a frozen edit departs from what a champion must be, and from the tests that the policy asks of one."""
    if freeze.entry["edit"]["recipe"] == "checkpoint":
        return f"{name} is a whole model. To build on it, name it as an entry's base."
    if not policy.file:
        return None
    stages = {stage["name"]: stage for stage in freeze.entry["stage"]}
    wanted = [term for term in policy.terms if term.startswith("guardrail ")]
    for stage, sets in policy.sets.items():
        taken = stages.get(stage, {}).get("set")
        if sets and taken not in sets:
            return f"A champion's {stage} takes the set {some(sets)}, and that of {name} does not."
        if sets:
            wanted.append(f"set {taken}")
    for term in wanted:
        if freeze.terms.get(term) != sha256_json(policy.terms[term]):
            return f"{name} was not frozen with the {term} as the policy has it."
    placebos = stages.get("confirm", {}).get("placebos") or 0
    if placebos < policy.placebos:
        return f"A champion faces {policy.placebos} placebos, and {name} has {placebos}."
    for key, value in policy.base.items():
        if freeze.entry["base"][key] != value:
            return f"A champion's [base] has {key} = {value!r}, and that of {name} does not."
    return None
