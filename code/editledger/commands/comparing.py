"""compare: the statistics on another harness's outcome files, with no ledger."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Protocol, cast, runtime_checkable

from editledger.errors import BadInput, CheckFailed
from editledger.execution.imported import outcome_rows, require_same_documents, with_metric
from editledger.experiments.edit.breakdowns import columns_to_break_down, picked
from editledger.experiments.edit.evidence import Evidence, Scores
from editledger.experiments.edit.rules import RULES
from editledger.formats.outcomes import Outcome, read_outcomes
from editledger.record.files import Json
from editledger.record.runs import Judgement, Planned
from editledger.record.workspace import Where
from editledger.schema.arms import REFERENCE, Arm, arms_of
from editledger.schema.measures import Measures
from editledger.schema.stage import Stage, usually_better

Files = Where | Sequence[Where]
"""One arm's outcomes, in one file or split over several."""


@runtime_checkable
class Frame(Protocol):
    """A data frame of pandas, which is not a dependency."""

    def to_json(self, *, orient: Literal["records"], double_precision: int) -> str: ...


Outcomes = Files | Frame | Sequence[Json]


@dataclass(frozen=True)
class Comparison:
    """The screen's verdict on outcome files."""

    verdict: str
    rule: str
    measures: Measures
    arms: list[Arm]
    details: Json


def compare(
    *,
    references: Sequence[Outcomes],
    edit: Outcomes,
    controls: Sequence[Outcomes] = (),
    metric: str | None = None,
    filter: str | None = None,
    lower_is_better: bool = False,
    by: str | Sequence[str] | None = None,
) -> Comparison:
    """The screen's statistics and rule on outcome files. `metric` is any numeric column, and `by` any other."""
    if isinstance(references, str | Frame) or len(references) not in (1, 2):
        raise BadInput("Give a list of one or two references.")
    arms = arms_of(len(references), len(controls))
    with TemporaryDirectory() as scratch:
        given = zip(arms, [*references, edit, *controls], strict=True)
        paths = {arm: _as_files(own, Path(scratch, f"{arm}.json")) for arm, own in given}
        try:
            read = {arm: read_outcomes(own, metric=metric, filter=filter) for arm, own in paths.items()}
        except BadInput as error:
            raise BadInput(str(error).replace(f"{scratch}{os.sep}", "")) from None
    # A score from 0 to 1 stands as `solved`. One arm's may happen to lie there while another's does not.
    judged = next((file.metric for file in read.values() if file.metric != "solved"), "solved")
    lower = lower_is_better or read[REFERENCE].lower_is_better or usually_better(metric or judged) == "lower"
    stage = Stage(name="screen", tasks="-", metric=judged, better="lower" if lower else "higher")
    outcomes = {arm: with_metric(file, stage, paths[arm]).rows for arm, file in read.items()}

    described = _descriptions(outcomes)
    columns = columns_to_break_down(
        list(map(picked, described.values())), [by] if isinstance(by, str) else by, "the outcomes"
    )
    plan = [Planned(task, group=own.get("group"), columns=picked(own, columns)) for task, own in described.items()]
    rows = [row for arm, own in outcomes.items() for row in outcome_rows(own, arm, described, "the reference")]
    require_same_documents(rows)
    judgement = RULES[max(RULES)].judge(Evidence(stage.model_copy(update={"by": columns}), plan, Scores(rows, arms)))
    if not isinstance(judgement, Judgement):
        raise CheckFailed("The rule asked for outcomes that a comparison cannot have.")
    measures = {name: value for name, value in judgement.measures.items() if not name.startswith("untouched")}
    return Comparison(judgement.verdict, judgement.rule, measures, arms, judgement.details)


def _descriptions(outcomes: Mapping[Arm, Sequence[Outcome]]) -> dict[str, dict[str, str]]:
    """Each of the reference's tasks with its group and other columns, from whichever arm gives them.

    A column on which arms or samples differ, such as a reply or a score, describes no task.
    """
    described: dict[str, dict[str, str]] = {outcome.id: {} for outcome in outcomes[REFERENCE]}
    varying = set()
    for arm, own in outcomes.items():
        for outcome in own:
            known = described.get(outcome.id, {})
            for column, value in (outcome.columns | ({"group": outcome.group} if outcome.group else {})).items():
                if known.setdefault(column, value) == value:
                    continue
                if column == "group":
                    raise BadInput(
                        f"Task {outcome.id} is in the group {value!r} in the {arm}, and in {known[column]!r} before. "
                        "Give a task one group."
                    )
                varying.add(column)
    return {task: {column: own[column] for column in own if column not in varying} for task, own in described.items()}


def _as_files(outcomes: Outcomes, path: Path) -> list[Path]:
    """A table goes through the same reader as a file."""
    if isinstance(outcomes, Frame):
        outcomes = json.loads(outcomes.to_json(orient="records", double_precision=15))
    if isinstance(outcomes, str | PathLike) or not all(isinstance(row, Mapping) for row in cast(list[Json], outcomes)):
        return paths_of(cast(Files, outcomes))
    rows = [dict(row) for row in cast(list[Json], outcomes)]
    for row in rows:
        if "id" not in row and "task" in row:  # as `outcomes` names it
            row["id"] = row.pop("task")
    path.write_text(json.dumps(rows))
    return [path]


def paths_of(files: Files) -> list[Path]:
    return [Path(files)] if isinstance(files, str | PathLike) else [Path(file) for file in files]
