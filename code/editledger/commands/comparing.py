"""compare: the statistics on another harness's outcome files, with no ledger."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from editledger.errors import BadInput
from editledger.execution.imported import outcome_rows, require_same_documents
from editledger.experiments.edit.evidence import Scores
from editledger.experiments.edit.rules.version1 import judge_screen
from editledger.formats.outcomes import read_outcomes
from editledger.record.runs import Planned
from editledger.record.workspace import Where
from editledger.schema.arms import REFERENCE, Arm, arms_of
from editledger.schema.measures import Measures
from editledger.schema.stage import Stage

Files = Where | Sequence[Where]
"""One arm's outcomes, in one file or split over several."""


@dataclass(frozen=True)
class Comparison:
    """The screen's verdict on outcome files."""

    verdict: str
    rule: str
    measures: Measures
    arms: list[Arm]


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
    arms = arms_of(len(references), len(controls))
    read = {
        arm: read_outcomes(paths_of(files), metric=metric, filter=filter).rows
        for arm, files in zip(arms, [*references, edit, *controls], strict=True)
    }
    plan = list({o.id: Planned(o.id, group=o.group) for o in read[REFERENCE]}.values())
    rows = [
        row
        for arm, outcomes in read.items()
        for row in outcome_rows(outcomes, arm, [task.id for task in plan], "the reference")
    ]
    require_same_documents(rows)
    judgement = judge_screen(Stage(name="screen", tasks="-"), plan, Scores(rows, arms))
    measures = {name: value for name, value in judgement.measures.items() if not name.startswith("untouched")}
    return Comparison(judgement.verdict, judgement.rule, measures, arms)


def paths_of(files: Files) -> list[Path]:
    return [Path(files)] if isinstance(files, str | PathLike) else [Path(file) for file in files]
