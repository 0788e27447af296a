"""Outcomes that another harness made, as the rows of a run."""

from collections import Counter
from collections.abc import Iterable, Sequence

from editledger.errors import BadInput, some
from editledger.formats.outcomes import Outcome
from editledger.record.files import Json


def outcome_rows(outcomes: Sequence[Outcome], arm: str, tasks: Iterable[str], owner: str) -> list[Json]:
    """The planned tasks are the denominator: none may be missing, and no other may be there."""
    given, planned = Counter(outcome.id for outcome in outcomes), dict.fromkeys(tasks)
    faults = {
        "lacks": [t for t in planned if t not in given],
        "has the foreign": [t for t in given if t not in planned],
    }
    if found := [f"{fault} task{'s' * (len(ids) > 1)} {some(ids)}" for fault, ids in faults.items() if ids]:
        raise BadInput(f"Beside {owner}, the {arm} {' and '.join(found)}. A gain needs the same tasks in every arm.")
    return [
        {
            "task": outcome.id,
            "arm": arm,
            "sample": outcome.sample,
            "solved": outcome.solved,
            **({"document": outcome.content} if outcome.content else {}),
            "behaviours": {"errors": int(outcome.error)} | outcome.behaviours,
        }
        for outcome in outcomes
    ]


def require_same_documents(rows: Sequence[Json]) -> None:
    first: dict[str, Json] = {}
    for row in rows:
        if "document" in row and first.setdefault(row["task"], row)["document"] != row["document"]:
            raise BadInput(
                f"Task {row['task']} is another document in the {row['arm']} than in the {first[row['task']]['arm']}."
            )
