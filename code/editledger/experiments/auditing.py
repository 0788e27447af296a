"""Every verdict of an entry, recomputed from its raw observations by the rules that it was frozen under."""

from msgspec.structs import replace

from editledger.errors import CheckFailed, LedgerError
from editledger.experiments.registry import frozen_entry, frozen_kind
from editledger.record.audit import changes, first_difference, rivals
from editledger.record.events import Pretest, Result, Start
from editledger.record.log import Record
from editledger.record.runs import result_of


def audit_entry(record: Record) -> list[str]:
    return (changes(record) or _misjudged(record)) + rivals(record)


def _misjudged(record: Record) -> list[str]:
    try:
        if record.freeze:
            frozen_entry(record)
    except CheckFailed as error:
        return [str(error).removesuffix(".")]
    problems = []
    for event in record.events:
        if not isinstance(event, Result | Pretest):
            continue
        try:
            again = _recomputed(record, event)
        except (LedgerError, KeyError, TypeError, ValueError) as error:  # rows are JSON, of whatever shape
            problems.append(f"{event.path} cannot be recomputed from its observations: {error}")
            continue
        differing = first_difference(event, again) if again else "verdicts"
        if differing:
            problems.append(f"{event.path} does not follow from its observations: recomputing gives other {differing}")
    return problems


def _recomputed(record: Record, event: Result | Pretest) -> Result | Pretest | None:
    if isinstance(event, Pretest):
        from editledger.experiments.edit.pretest.judgement import judge_recorded

        judged = judge_recorded(record, event)
        return replace(event, verdict=judged.verdict, measures=judged.stored_measures, details=judged.details)
    start = record.by_hash(Start, event.run)
    judgement = frozen_kind(record).judge(record, frozen_entry(record), start)
    return result_of(record, start, judgement) if judgement else None
