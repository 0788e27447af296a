"""lm-eval's `--log_samples` files: a row for each document and filter."""

import re
from datetime import datetime
from pathlib import Path

from editledger.formats.outcomes.outcome import Outcome, Placed, choose
from editledger.formats.rows import Row, as_number, column_name, shown

# Only the file's name tells the task and the time.
_NAME = re.compile(r"samples_(.+)_(\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d)(\.\d{6})?")


def created(path: Path) -> datetime | None:
    if not (found := _NAME.search(path.name)):
        return None
    try:
        # The stamp has no zone: it is taken as this machine's local time.
        return datetime.strptime(found[2] + (found[3] or ".0"), "%Y-%m-%dT%H-%M-%S.%f").astimezone()
    except (ValueError, OverflowError):
        return None


def read(rows: list[Row], metric: str | None, filter: str | None) -> list[Placed]:
    tasks: dict[str, list[Row]] = {}
    for row in rows:
        found = _NAME.search(row.path.name)
        tasks.setdefault(found[1] if found else "", []).append(row)
    placed = []
    for task, samples in tasks.items():
        path = samples[0].path
        kept = choose(path, "filter", filter, {_filter(row) for row in samples})
        samples = [row for row in samples if _filter(row) == kept]
        score = choose(path, "metric", metric, {name for row in samples for name in _metrics(row)})
        for row in samples:
            prefix = f"{task or row.path.stem}/" if len(tasks) > 1 else ""
            name = prefix + row.required("doc_id")
            placed.append((row.where, Outcome(name, _solved(row, score), content=row.label("doc_hash"))))
    return placed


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


def _solved(row: Row, metric: str) -> float:
    value = row.cells.get(column_name(metric))
    if (solved := as_number(value)) is None or not 0 <= solved <= 1:
        raise row.error(metric, f"is {shown(value)}, not a score from 0 to 1. Choose another with --metric.")
    return solved
