"""compare: the statistics on another harness's outcome files, with no ledger."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from editledger.errors import BadInput, some
from editledger.formats.outcomes import Outcome, read_outcomes
from editledger.record.files import Json
from editledger.record.workspace import Where
from editledger.schema.measures import Measures
from editledger.schema.stages import Stage, arm_names
from editledger.verdicts.stage import Outcomes, Planned, judge_screen

Files = Where | Sequence[Where]
"""One arm's outcomes, in one file or split over several."""


@dataclass(frozen=True)
class Comparison:
    verdict: str
    rule: str
    measures: Measures
    arms: list[str]


def compare(
    *,
    references: Sequence[Files],
    edit: Files,
    controls: Sequence[Files] = (),
    metric: str | None = None,
    filter: str | None = None,
) -> Comparison:
    """The screen's statistics and rule on outcome files, with no ledger."""
    if isinstance(references, str) or len(references) not in (1, 2):
        raise BadInput("Give a list of one or two references.")
    arms = arm_names(len(references), len(controls))
    read = {
        arm: read_outcomes(paths_of(files), metric=metric, filter=filter).rows
        for arm, files in zip(arms, [*references, edit, *controls], strict=True)
    }
    plan = list({o.id: Planned(o.id, group=o.group) for o in read["reference"]}.values())
    rows = [row for arm, outcomes in read.items() for row in outcome_rows(outcomes, arm, plan, "the reference")]
    require_same_documents(rows)
    judgement = judge_screen(Stage(name="screen", tasks="-"), plan, Outcomes(rows, arms))
    measures = {name: value for name, value in judgement.measures.items() if not name.startswith("untouched")}
    return Comparison(judgement.verdict, judgement.rule, measures, arms)


def paths_of(files: Files) -> list[Path]:
    return [Path(files)] if isinstance(files, str | PathLike) else [Path(file) for file in files]


def outcome_rows(outcomes: Sequence[Outcome], arm: str, plan: Sequence[Planned], owner: str) -> list[Json]:
    """The planned tasks are the denominator: none may be missing, and no other may be there."""
    given, planned = Counter(outcome.id for outcome in outcomes), dict.fromkeys(task.id for task in plan)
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
