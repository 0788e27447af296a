"""Outcomes that another harness made, as the rows of a run."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from editledger.errors import BadInput, some
from editledger.formats.outcomes import Outcome, OutcomeFile, read_outcomes
from editledger.formats.rows import column_name
from editledger.record.files import Json
from editledger.schema.arms import Arm
from editledger.schema.stage import Stage

_OUTAGE_TASKS = 4
"""On fewer tasks, ordinary errors can well be all that an arm has."""


def read_judged(paths: Sequence[Path], stage: Stage, metric: str | None, filter: str | None) -> OutcomeFile:
    """Outcome files, read for the stage's metric unless `metric` names what to read."""
    column = _column(stage)
    supplied = column in ("errors", "empty_patch")  # by the readers themselves
    return with_metric(
        read_outcomes(paths, metric=metric or (None if supplied else column), filter=filter), stage, paths
    )


def _column(stage: Stage) -> str:
    name = stage.metric or "solved"
    return (stage.behaviours[name].column if name in stage.behaviours else None) or name


def with_metric(outcomes: OutcomeFile, stage: Stage, paths: Sequence[Path]) -> OutcomeFile:
    """Every task that did not err must have the stage's metric."""
    column = _column(stage)
    if outcomes.lower_is_better and stage.better == "higher" and outcomes.metric == column:
        raise BadInput(f'{column} is read as a loss, and the {stage.name} was frozen with better = "higher".')
    rows = [_with_column(outcome, column) for outcome in outcomes.rows]
    lacking = [outcome.id for outcome in rows if not outcome.error and not _has(outcome, column)]
    if lacking:
        raise BadInput(
            f"The {stage.name} is judged by `{column}`, which {paths[0].name} lacks for {some(lacking)}. "
            "Give every task a value, or mark it as an error."
        )
    return replace(outcomes, rows=rows)


def _with_column(outcome: Outcome, column: str) -> Outcome:
    """Under one spelling in every arm, whichever the file had."""
    behaviours = {column_name(name) if name == column else name: value for name, value in outcome.behaviours.items()}
    return replace(outcome, behaviours=behaviours)


def _has(outcome: Outcome, column: str) -> bool:
    if column == "solved":
        return outcome.solved is not None
    return column == "errors" or column_name(column) in outcome.behaviours


def outcome_rows(outcomes: Sequence[Outcome], arm: str, tasks: Iterable[str], owner: str) -> list[Json]:
    """The planned tasks are the denominator: none may be missing, and no other may be there."""
    given = dict.fromkeys(outcome.id for outcome in outcomes)
    planned = dict.fromkeys(tasks)
    faults = {
        "lacks": [task for task in planned if task not in given],
        "has the foreign": [task for task in given if task not in planned],
    }
    found = [f"{fault} {'tasks' if ids[1:] else 'task'} {some(ids)}" for fault, ids in faults.items() if ids]
    if found:
        raise BadInput(f"Beside {owner}, the {arm} {' and '.join(found)}. A gain needs the same tasks in every arm.")
    return [_row(outcome, arm) for outcome in outcomes]


def _row(outcome: Outcome, arm: str) -> Json:
    row: Json = {"task": outcome.id, "arm": arm, "sample": outcome.sample}
    if outcome.solved is not None:
        row["solved"] = outcome.solved
    if outcome.content:
        row["document"] = outcome.content
    return row | {"behaviours": {"errors": int(outcome.error)} | outcome.behaviours}


def all_errors(rows: Sequence[Json]) -> bool:
    return all(row["behaviours"].get("errors") for row in rows)


def is_outage(rows: Sequence[Json]) -> bool:
    """Of one arm's rows. An edit may really break an agent, but it gains nothing from a broken yardstick."""
    yardstick = Arm(rows[0]["arm"]).role in ("reference", "placebo")
    return yardstick and all_errors(rows) and len({row["task"] for row in rows}) >= _OUTAGE_TASKS


def require_same_documents(rows: Sequence[Json]) -> None:
    first: dict[str, Json] = {}
    for row in rows:
        if "document" in row and first.setdefault(row["task"], row)["document"] != row["document"]:
            raise BadInput(
                f"Task {row['task']} is another document in the {row['arm']} than in the {first[row['task']]['arm']}."
            )
