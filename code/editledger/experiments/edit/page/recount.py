"""What a page says of a run that its result does not hold, counted again from the rows. No verdict rests on it."""

from collections import Counter
from dataclasses import replace
from statistics import fmean

from editledger.experiments.edit.breakdowns import columns_to_break_down, labels_of
from editledger.experiments.edit.evidence import Scores
from editledger.experiments.edit.rules.version1 import groups_of
from editledger.experiments.edit.tasks import tasks_of_run
from editledger.record.events import Start
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.runs import Planned, plan_of, rows_of
from editledger.record.view import Recount, Run
from editledger.schema.arms import EDIT, REFERENCE
from editledger.schema.measures import Measure, Measures
from editledger.schema.stage import Stage
from editledger.statistics import paired

RIGHT_BUT_LONG = "right, but over budget"


def recounted(record: Record, start: Start, run: Run) -> Run:
    stage = next(Stage.model_validate(own) for own in record.frozen.entry["stage"] if own["name"] == run.stage)
    found = Recount(aggregates={name: own.aggregate for name, own in stage.behaviours.items()})
    under_rules_1 = record.frozen.rules == 1
    if not run.flips or not (under_rules_1 or stage.scorer == "closed-contains"):
        return replace(run, recount=found)

    judged = plan_of(record, start)[: int(run.measures["tasks"].value)]
    rows = rows_of(record, start)
    wins, losses = _reasons(rows, judged)
    found = replace(found, wins=dict(Counter(wins.values())), losses=dict(Counter(losses.values())))
    if under_rules_1:
        found = replace(found, by=_breakdowns(record, start, stage, Scores(rows, stage.arms), judged))
    reasons = wins | losses
    flips = [replace(flip, unsolved=reasons.get(flip.task) or flip.unsolved) for flip in run.flips]
    return replace(run, recount=found, flips=flips)


def _reasons(rows: list[Json], judged: list[Planned]) -> tuple[dict[str, str], dict[str, str]]:
    """By task, why the reference failed where the edit won, and why the edit failed where it lost."""
    samples: dict[tuple[str, str], list[Json]] = {}
    for row in rows:
        samples.setdefault((row["task"], row["arm"]), []).append(row)
    wins, losses = {}, {}
    for task in judged:
        theirs, ours = samples[task.id, REFERENCE], samples[task.id, EDIT]
        lead = fmean(row["solved"] for row in ours) - fmean(row["solved"] for row in theirs)
        if lead > 0:
            wins[task.id] = _why_unsolved(theirs)
        elif lead < 0:
            losses[task.id] = _why_unsolved(ours)
    return wins, losses


def _why_unsolved(samples: list[Json]) -> str:
    row = min(samples, key=lambda row: row["solved"])
    did = row.get("behaviours", {})
    if did.get("errors") or row.get("unsolved") == "error":
        return "error"
    if did.get("cap_hit"):
        return RIGHT_BUT_LONG if did.get("correct", 0) > row["solved"] else "over budget"
    return "wrong" if "reply" in row else ""


def _suffix(name: str) -> str:
    """The word that ends an id such as cooked-1-bare. Any other id is its own, and so makes no breakdown."""
    last = name.rpartition("-")[2]
    return last if last.isalpha() else name


def _breakdowns(
    record: Record, start: Start, stage: Stage, scores: Scores, judged: list[Planned]
) -> dict[str, Measures]:
    """Rules 1 recorded none. By column, named as rules 2 would name them."""
    tasks = tasks_of_run(record, stage, start)
    labels = [labels_of(tasks[task.id]) for task in judged]
    if not any(own.keys() - {"group"} for own in labels):  # such a file tells its kinds apart only in its ids
        labels = [{**own, "id suffix": _suffix(task.id)} for task, own in zip(judged, labels, strict=True)]
    z = paired.Z_AFTER_STOPPING if start.test else paired.Z
    found: dict[str, Measures] = {}
    for column in columns_to_break_down(labels, None, stage.tasks):
        found[column] = {}
        for value in sorted({own[column] for own in labels if column in own}):
            among = [task for task, own in zip(judged, labels, strict=True) if own.get(column) == value]
            gain = paired.gain(scores.lead(EDIT, scores.references, among), groups_of(among), z)
            found[column] |= {f"by.{column}.{value}.tasks": Measure(len(among)), f"by.{column}.{value}.gain": gain}
    return found
