"""One arm's outcomes, from plain tables or from another harness."""

from collections.abc import Sequence
from pathlib import Path

from editledger.errors import BadInput, some
from editledger.formats.outcomes import inspect_logs, lm_eval, plain, swe_bench
from editledger.formats.outcomes.inspect_archive import read_archive
from editledger.formats.outcomes.outcome import Outcome, OutcomeFile, Placed
from editledger.formats.rows import Row, column_name
from editledger.formats.tables import read_rows

__all__ = ["Outcome", "OutcomeFile", "read_outcomes"]

_OPTIONS = {"plain": ("metric",), "swe-bench": (), "lm-eval": ("metric", "filter"), "inspect": ("metric",)}


def read_outcomes(paths: Sequence[Path], *, metric: str | None = None, filter: str | None = None) -> OutcomeFile:
    """`metric` is a numeric column, an lm-eval metric or an Inspect scorer."""
    if metric == "solved":
        metric = None
    if not paths:
        raise BadInput("No outcome file was given. Name at least one.")
    files = [_rows(path, metric) for path in paths]
    rows = [row for file in files for row in file]
    format = _format(files[0][0])
    for file in files:
        if (other := _format(file[0])) != format:
            raise BadInput(
                f"{paths[0]} is in the {format} format and {file[0].path} in the {other} format. "
                "Give all files of one arm in one format."
            )
    for option, value in ("metric", metric), ("filter", filter):
        if value is not None and option not in _OPTIONS[format]:
            raise BadInput(f"{paths[0]} is in the {format} format, which has no {option}s. Drop --{option}.")

    times = []
    if format == "lm-eval":
        reading, times = lm_eval.read(rows, metric, filter), [lm_eval.created(path) for path in paths]
    elif format == "inspect":
        reading, times = inspect_logs.read(rows, metric), [inspect_logs.created(log) for log in rows]
    elif format == "swe-bench":
        reading = swe_bench.read(rows)
    else:
        reading = plain.read([row for file in files for row in plain.unkeyed(file)], metric)
    _refuse_doubles(reading.placed)
    outcomes = [outcome for _, outcome in reading.placed]
    created = min((time for time in times if time), default=None)
    return OutcomeFile(outcomes, format, created, reading.metric, reading.lower_is_better)


def _rows(path: Path, metric: str | None) -> list[Row]:
    if path.suffix.lower() == ".eval":
        return [read_archive(path)]
    return list(read_rows(path, [*plain.COLUMNS, *plain.SOLVED, column_name(metric or "solved")]))


def _format(row: Row) -> str:
    if "resolved_ids" in row.cells or isinstance(row.cells.get("resolved"), list):
        return "swe-bench"
    if isinstance(row.cells.get("eval"), dict) and "solved" not in row.cells:
        return "inspect"
    if row.typed and "doc_id" in row.cells and "solved" not in row.cells:
        return "lm-eval"
    if "results" in row.cells and "configs" in row.cells:
        raise BadInput(
            f"{row.path} holds lm-eval's totals, not each task's outcome. "
            "Run it with --log_samples, and give the samples_*.jsonl files."
        )
    if any(isinstance(cell, dict) and "patch_exists" in cell for cell in row.cells.values()):
        raise BadInput(
            f"{row.path} is SWE-bench's report on one instance, and failed instances often leave none. "
            "Give the run report, MODEL.RUN_ID.json."
        )
    return "plain"


def _refuse_doubles(placed: list[Placed]) -> None:
    seen: dict[tuple[str, int], str] = {}
    doubled: dict[str, str] = {}
    for where, outcome in placed:
        if (key := (outcome.id, outcome.sample)) in seen:
            doubled.setdefault(outcome.id, f"{where}: `id` {outcome.id!r} is already in {seen[key]}.")
        seen[key] = where
    if doubled:
        first, *others = doubled
        also = f" Also doubled: {some(others)}." if others else ""
        raise BadInput(
            f"{doubled[first]}{also} Keep one outcome for each task, or number repeats in a `sample` column."
        )
