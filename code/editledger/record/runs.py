"""A run as its events tell it: its plan, its observations and its end."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec

from editledger.record.events import Event, Failure, Import, Measurement, Pretest, Result, Shard, Start
from editledger.record.files import Json, json_lines
from editledger.record.log import Record
from editledger.record.values import StoredMeasure
from editledger.schema.measures import Measure, Measures


@dataclass(frozen=True)
class Planned:
    """A task's place in a run, fixed before any is measured."""

    id: str
    content: str = ""
    group: str | None = None
    shard: int = 0
    look: int = 0
    touched: bool = False
    """The entry or an ancestor was tuned on it."""
    source: str = ""
    """The set that it belongs to, within which its id counts."""
    shown: Sequence[str] = field(default=(), compare=False)
    """Hashes of the texts that it shows the model, by which it is known in another form."""
    columns: Mapping[str, str] = field(default_factory=dict, compare=False)
    """Its values in the columns by which results are broken down."""


@dataclass(frozen=True)
class Judgement:
    """What a rule makes of observations."""

    verdict: str
    rule: str
    """The rule with its thresholds, in words."""
    measures: Measures
    details: Json = field(default_factory=dict)

    @property
    def stored_measures(self) -> dict[str, StoredMeasure]:
        return {name: StoredMeasure(value=m.value, low=m.low, high=m.high) for name, m in self.measures.items()}


def plan_of(record: Record, start: Start) -> list[Planned]:
    return read_plan(record, start, start.plan)


def guardrail_plan(record: Record, name: str) -> list[Planned]:
    freeze = record.frozen
    return read_plan(record, freeze, freeze.guardrails[name]["plan"])


def read_plan(record: Record, event: Event, relative: str) -> list[Planned]:
    return list(_decoded_plan(record.file(event, relative).read_bytes()))


@lru_cache(16)
def _decoded_plan(lines: bytes) -> list[Planned]:
    return [Planned(**row) for row in msgspec.json.Decoder().decode_lines(lines)]


def plan_bytes(plan: Iterable[Planned]) -> bytes:
    return json_lines({key: value for key, value in vars(task).items() if value or key == "id"} for task in plan)


def observations(record: Record, start: Start, guardrail: str | None = None) -> list[Shard | Import]:
    """Those of the stage's own tasks, or of one guardrail's."""
    events = [event for event in record.of_run(Measurement, start) if isinstance(event, Shard | Import)]
    return [event for event in events if event.guardrail == guardrail]


def rows_of(record: Record, start: Start, guardrail: str | None = None) -> list[Json]:
    return [row for event in observations(record, start, guardrail) for row in record.rows(event, event.rows)]


def result_of(record: Record, start: Start, judgement: Judgement) -> Result:
    """What the run's result event must say."""
    labels = list(start.labels)
    if any(event.retrospective for event in record.of_run(Import, start)):
        labels.append("retrospective")
    return Result(
        run=start.hash,
        stage=start.stage,
        replicate=start.replicate,
        labels=labels,
        verdict=judgement.verdict,
        rule=judgement.rule,
        measures=judgement.stored_measures,
        details=judgement.details,
    )


def results(record: Record) -> dict[str, Result]:
    """Each finished stage's result. Replicates stand beside these and never replace one."""
    found: dict[str, Result] = {}
    for result in record.all(Result):
        if not result.replicate:
            found.setdefault(result.stage, result)
    return found


def starts(record: Record, stage: str, *, replicate: bool = False) -> list[Start]:
    return [start for start in record.all(Start) if (start.stage, start.replicate) == (stage, replicate)]


def ending(record: Record, start: Start) -> Result | Failure | None:
    """A run's result, or the failed check that made it invalid."""
    invalid = [failure for failure in record.of_run(Failure, start) if failure.invalid]
    ends: list[Result | Failure] = [*record.of_run(Result, start), *invalid]
    return ends[0] if ends else None


def open_run(record: Record, stage: str, *, replicate: bool = False) -> Start | None:
    begun = starts(record, stage, replicate=replicate)
    return begun[-1] if begun and not ending(record, begun[-1]) else None


def measures_of(event: Result | Pretest) -> Measures:
    """Under their full names. An assay has one stage, whose name is left out."""
    stage = event.stage if isinstance(event, Result) else "pretest"
    prefix = f"{stage}." if stage in ("pretest", "screen", "confirm") else ""
    return {prefix + name: Measure(**measure) for name, measure in event.measures.items()}
