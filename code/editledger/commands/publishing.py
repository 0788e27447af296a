"""site: a static page for each entry, and an index."""

from dataclasses import dataclass
from pathlib import Path

from editledger.errors import BadInput, LedgerError
from editledger.experiments.auditing import audit_entry
from editledger.experiments.programme import Programme
from editledger.experiments.views import teller_of, view
from editledger.pages.site import SiteWriter
from editledger.record.audit import audit_links
from editledger.record.log import records
from editledger.record.overview import overview
from editledger.record.policy import with_policy
from editledger.record.redaction import without_paths
from editledger.record.workspace import Where, Workspace

_MALFORMED = (LedgerError, LookupError, TypeError, ValueError, AttributeError, StopIteration)
"""What a record can raise whose contents no command wrote."""


@dataclass(frozen=True)
class Site:
    """What `site` wrote."""

    index: Path
    drawn: int
    kept: int
    """Both count entries' pages."""
    failing: list[str]
    """The entries that are marked as failing verification."""


def site(*, out: Where | None = None, workspace: Where = ".") -> Site:
    """Verify every entry, and write the site to `out`, or to site/ in the workspace."""
    place = Workspace.find(workspace)
    root = Path(out).resolve() if out else place.path("site")
    if any(root.is_relative_to(place.root / data) for data in ("ledger", "materials", "edits", "controls")):
        raise BadInput(f"{out} lies among the workspace's data. Name another folder for the site.")
    ledger = records(place)
    links = audit_links(with_policy(place, ledger))
    programme = Programme(place, ledger)
    views = []
    with SiteWriter(root) as writer:
        for name, record in ledger.items():
            problems = audit_entry(record) + links.get(name, [])
            try:
                own = view(record, problems, programme)
                writer.add_entry(own, teller_of(own), place)
                views.append(own)
            except _MALFORMED as error:
                if not problems:
                    raise  # the entry verifies, so the fault is ours and must not pass for tampering
                cause = without_paths(f"Its record cannot be read: {type(error).__name__}: {error}")
                writer.add_unreadable(name, [*problems, cause])
        writer.add_index(overview(ledger, views, programme.pools()))
    return Site(root / "index.html", writer.drawn, len(ledger) - writer.drawn, writer.failing)
