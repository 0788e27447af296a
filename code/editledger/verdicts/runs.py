"""A run's result, as a pure function of the events that it names."""

import json

from editledger.record.events import Event, Record
from editledger.record.files import Json
from editledger.schema.entry import Entry, Pretest
from editledger.schema.measures import Measure, Measures
from editledger.verdicts.stage import Outcomes, Planned, judge

RULES = 1
"""The version of every verdict rule. A freeze records it, and an entry is always judged by its own."""


def frozen_entry(record: Record) -> Entry | None:
    freeze = record.last("freeze")
    return Entry.model_validate(freeze.data["entry"]) if freeze else None


def plan_of(record: Record, start: Event) -> list[Planned]:
    return [Planned(**row) for row in record.rows(start)]


def observations(record: Record, start: Event) -> list[Event]:
    return [e for e in record.events if e.kind in ("shard", "import") and e.data["run"] == start.hash]


def rows_of(record: Record, start: Event) -> list[Json]:
    return [row for event in observations(record, start) for row in record.rows(event)]


def run_result(record: Record, entry: Entry, start: Event) -> Json | None:
    """What the result event must say, or None while the run is unfinished."""
    if entry.assay:
        from editledger.verdicts.assay import judge_assay

        selection = record.last("selection", run=start.hash)
        done = selection and len(observations(record, start)) == 2
        judgement = judge_assay(record.rows(selection), rows_of(record, start)) if selection and done else None
    else:
        stage = entry.stage_named(start.data["stage"])
        outcomes = Outcomes(rows_of(record, start), stage.arms)
        judgement = judge(stage, plan_of(record, start), outcomes, start.data["test"])
    if not judgement:
        return None
    labels = [
        *start.data["labels"],
        *(["retrospective"] if record.last("import", run=start.hash, retrospective=True) else []),
    ]
    about = {
        "run": start.hash,
        "stage": start.data["stage"],
        "replicate": start.data["replicate"],
        "labels": labels,
    }
    return about | judgement.as_json()


def pretest_result(observed: Json, rule: Pretest) -> Json:
    from editledger.verdicts.pretest import judge_pretest, tabulate

    return judge_pretest(tabulate(observed), rule).as_json()


def recomputed(record: Record, event: Event) -> Json | None:
    """The judged part of a result or pre-test event, from its raw observations."""
    if event.kind == "pretest":
        return pretest_result(
            json.loads(record.file(event).read_bytes()), Pretest.model_validate(event.data["settings"])
        )
    entry = frozen_entry(record)
    return run_result(record, entry, record.by_hash(event.data["run"])) if entry else None


def measures_of(event: Event) -> Measures:
    """A result's or pre-test's measures, under their full names."""
    stage = event.data.get("stage", "pretest")
    prefix = "" if stage == "assay" else f"{stage}."
    return {prefix + name: Measure(**measure) for name, measure in event.data["measures"].items()}
