"""lm-eval's `--log_samples` files: a row for each document and filter."""

import math
import re
from datetime import datetime
from pathlib import Path

from editledger.errors import BadInput
from editledger.formats.outcomes.outcome import Outcome, Reading, are_scores, as_columns, choose
from editledger.formats.rows import Row, as_number, column_name, shown

# Only the file's name tells the task and the time.
_NAME = re.compile(r"samples_(.+)_(\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d)(\.\d{6})?")
_LOSSES = ("perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte")


def created(path: Path) -> datetime | None:
    if not (found := _NAME.search(path.name)):
        return None
    try:
        # The stamp has no zone: it is taken as this machine's local time.
        return datetime.strptime(found[2] + (found[3] or ".0"), "%Y-%m-%dT%H-%M-%S.%f").astimezone()
    except (ValueError, OverflowError):
        return None


def read(rows: list[Row], metric: str | None, filter: str | None) -> Reading:
    tasks: dict[str, list[Row]] = {}
    for row in rows:
        found = _NAME.search(row.path.name)
        tasks.setdefault(found[1] if found else "", []).append(row)
    documents = []
    for task, samples in tasks.items():
        path = samples[0].path
        kept = choose(path, "filter", filter, {_filter(row) for row in samples})
        samples = [row for row in samples if _filter(row) == kept]
        chosen = choose(path, "metric", metric, {name for row in samples for name in _metrics(row)})
        for row in samples:
            prefix = f"{task or row.path.stem}/" if len(tasks) > 1 else ""
            documents.append((prefix + row.required("doc_id"), row, chosen, _required(row, chosen)))

    names = {chosen for _, _, chosen, _ in documents}
    is_loss = not names.isdisjoint(_LOSSES)
    is_score = not is_loss and are_scores(value for *_, value in documents)
    if not is_score and len(names) > 1:
        raise BadInput(f"These files have different metrics: {', '.join(sorted(names))}. Choose one with --metric.")
    placed = []
    for name, row, chosen, value in documents:
        values = {other: _value(row, other) for other in _metrics(row) if other != chosen}
        behaviours = {other: number for other, number in values.items() if number is not None}
        if metric or not is_score:
            behaviours[chosen] = value
        outcome = Outcome(
            id=name,
            solved=value if is_score else None,
            content=row.label("doc_hash"),
            behaviours=behaviours,
            columns=as_columns(row.cells.get("doc")),
        )
        placed.append((row.where, outcome))
    return Reading(placed, "solved" if is_score else names.pop(), is_loss)


def _filter(row: Row) -> str:
    return row.label("filter") or "none"


def _metrics(row: Row) -> list[str]:
    """Older releases do not list them."""
    metrics = list(row.texts("metrics")) or [
        name for name, value in row.others(["doc_id", "target"]).items() if isinstance(value, int | float)
    ]
    if not metrics:
        raise row.missing("metrics", "Run lm-eval again without --predict_only.")
    return metrics


def _value(row: Row, metric: str) -> float | None:
    """For a perplexity lm-eval logs a log-likelihood, alone or with a length, and this is the document's loss."""
    value = row.cells.get(column_name(metric))
    if metric not in _LOSSES:
        return as_number(value)
    pair = value if isinstance(value, list) and len(value) == 2 else [value, 1]
    likelihood, length = map(as_number, pair)
    if likelihood is None or not length:
        return None
    nats = -likelihood / length
    return nats / math.log(2) if metric == "bits_per_byte" else nats


def _required(row: Row, metric: str) -> float:
    value = _value(row, metric)
    if value is None:
        written = shown(row.cells.get(column_name(metric)))
        raise row.error(metric, f"is {written}, not a score of one document. Choose another with --metric.")
    return value
