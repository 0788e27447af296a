"""SWE-bench run reports."""

from editledger.formats.outcomes.outcome import Outcome, Reading
from editledger.formats.rows import Row

_STATUSES = ("resolved_ids", "unresolved_ids", "empty_patch_ids", "error_ids")
_OLDER_ERRORS = ("no_apply", "no_logs", "install_fail", "reset_failed", "test_errored", "test_timeout")


def read(reports: list[Row]) -> Reading:
    placed = []
    for report in reports:
        statuses = _statuses(report) if "resolved_ids" in report.cells else _older_statuses(report)
        for name, status in sorted(statuses.items()):
            outcome = Outcome(
                id=name,
                solved=float(status == "resolved_ids"),
                error=status == "error_ids",
                behaviours={"empty_patch": float(status == "empty_patch_ids")},
            )
            placed.append((str(report.path), outcome))
    return Reading(placed)


def _older_statuses(report: Row) -> dict[str, str]:
    """Before 2024's harness, a report listed the instances that reached or failed each step."""
    if not report.texts("generated"):
        raise report.missing("generated", "Give the harness's whole report, which lists the failures too.")
    statuses = dict.fromkeys(report.texts("generated"), "unresolved_ids")
    statuses |= {name: "error_ids" for step in _OLDER_ERRORS for name in report.texts(step)}
    statuses |= dict.fromkeys(report.texts("no_generation"), "empty_patch_ids")
    return statuses | dict.fromkeys(report.texts("resolved"), "resolved_ids")


def _statuses(report: Row) -> dict[str, str]:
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
    broken = [name for name in report.texts("infra_failure_ids") if statuses.get(name) == "unresolved_ids"]
    return statuses | dict.fromkeys(broken, "error_ids")
