"""SWE-runtime run reports."""

from editledger.formats.outcomes.outcome import Outcome, Placed
from editledger.formats.rows import Row

_STATUSES = ("resolved_ids", "unresolved_ids", "empty_patch_ids", "error_ids")


def read(reports: list[Row]) -> list[Placed]:
    return [(str(report.path), outcome) for report in reports for outcome in _outcomes(report)]


def _outcomes(report: Row) -> list[Outcome]:
    """The statuses cover the submitted ids that are in the dataset, and no others."""
    statuses: dict[str, str] = {}
    for status in _STATUSES:
        if not isinstance(report.cells.get(status), list):
            raise report.missing(status, "Give the harness's run report, which lists the failures too.")
        for name in report.texts(status):
            if statuses.setdefault(name, status) != status:
                raise report.error(status, f"and `{statuses[name]}` both list {name!r}. Grade the run again.")
    if not statuses:
        raise report.error("submitted_ids", "has no instance of the dataset. Check the run's dataset name.")
    return [
        Outcome(
            id=name,
            solved=float(status == "resolved_ids"),
            error=status == "error_ids",
            behaviours={"empty_patch": float(status == "empty_patch_ids")},
        )
        for name, status in sorted(statuses.items())
    ]
