"""Inspect's logs. Scorers are the metrics, and epochs are samples."""

from collections import Counter
from dataclasses import replace
from datetime import datetime
from typing import Any

from editledger.errors import BadInput, some
from editledger.formats.messages import read_objects
from editledger.formats.outcomes.outcome import Outcome, Reading, are_scores, as_columns, choose
from editledger.formats.rows import Row, as_number, shown

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}


def created(log: Row) -> datetime | None:
    try:
        time = datetime.fromisoformat(str(log.cells["eval"].get("created")))
        return time if time.tzinfo else time.astimezone()
    except (ValueError, OverflowError):
        return None


def read(logs: list[Row], metric: str | None) -> Reading:
    tasks = [str(_table(log, "eval", log.cells.get("eval")).get("task")) for log in logs]
    several = len(set(tasks)) > 1
    placed = [
        (str(log.path), outcome)
        for log, task in zip(logs, tasks, strict=True)
        for outcome in _outcomes(log, metric, f"{task}/" if several else "")
    ]
    if metric is None or are_scores(outcome.solved or 0 for _, outcome in placed):
        return Reading(placed)
    return Reading([(where, replace(outcome, solved=None)) for where, outcome in placed], metric)


def _outcomes(log: Row, metric: str | None, prefix: str) -> list[Outcome]:
    if log.cells.get("invalidated"):
        raise BadInput(f"{log.path} has invalidated samples. Run them again with `inspect eval-retry`.")
    # A sample that was retried is logged twice, and the last one stands.
    samples = {
        (log.as_text("samples.id", sample.get("id")), _epoch(log, sample)): sample
        for sample in read_objects(log, "samples", log.cells.get("samples") or [])
    }
    _refuse_unfinished(log, set(samples))
    if not samples:
        raise BadInput(f"{log.path} has no samples. Run the evaluation again without --no-log-samples.")
    scores = {key: _scores(log, sample) for key, sample in samples.items()}
    offered = {name for found in scores.values() for name in found}
    if not offered and not all(sample.get("error") for sample in samples.values()):
        raise BadInput(f"{log.path} has no scores. Score it with `inspect score`.")
    scorer = choose(log.path, "metric", metric, offered) if offered else ""

    outcomes = []
    for (name, epoch), sample in samples.items():
        value = scores[name, epoch].get(scorer)
        outcome = Outcome(prefix + name, sample=epoch - 1, columns=as_columns(sample.get("metadata")))
        if sample.get("error") or value is None:
            outcomes.append(replace(outcome, error=True))
            continue
        number = _GRADES.get(str(value), as_number(value))
        problem = f"{log.path}, sample {name}: `{scorer}` is {shown(value)}, not C, P, I, N or"
        if number is None:
            raise BadInput(f"{problem} a number. Choose another scorer with --metric.")
        if metric is None and not 0 <= number <= 1:
            raise BadInput(f"{problem} a score from 0 to 1. To compare it as a number, give --metric {scorer}.")
        outcomes.append(replace(outcome, solved=number, behaviours={metric: number} if metric else {}))
    return outcomes


def _table(log: Row, place: str, value: object) -> dict[str, Any]:
    if not isinstance(table := value or {}, dict):
        raise log.error(place, f"is {shown(value)}, not an object. Give the log as Inspect wrote it.")
    return table


def _epoch(log: Row, sample: dict[str, Any]) -> int:
    if type(epoch := sample.get("epoch", 1)) is not int or epoch < 1:
        raise log.error("samples.epoch", f"is {shown(epoch)}. Give the log as Inspect wrote it.")
    return epoch


def _scores(log: Row, sample: dict[str, Any]) -> dict[str, Any]:
    """By scorer, or by `scorer.key` where one gives several values."""
    scores: dict[str, Any] = {}
    for scorer, score in _table(log, "samples.scores", sample.get("scores")).items():
        value = _table(log, f"samples.scores.{scorer}", score).get("value")
        scores |= {f"{scorer}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {scorer: value}
    # NaN, which alone differs from itself, means unscored.
    return {name: value for name, value in scores.items() if value is not None and value == value}


def _refuse_unfinished(log: Row, done: set[tuple[str, int]]) -> None:
    """The samples that a stopped run never reached would otherwise leave the denominator."""
    if log.cells.get("status") == "success":
        return
    spec = _table(log, "eval", log.cells.get("eval"))
    planned = _table(log, "eval.dataset", spec.get("dataset")).get("sample_ids")
    epochs = int(as_number(_table(log, "eval.config", spec.get("config")).get("epochs")) or 1)
    runs = Counter(name for name, _ in done)
    if isinstance(planned, list) and (left := [str(name) for name in planned if runs[str(name)] < epochs]):
        raise BadInput(f"{log.path} stopped before finishing {some(left)}. Run `inspect eval-retry` on it.")
