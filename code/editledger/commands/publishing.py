"""site: a static page for each entry, and an index."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from editledger.errors import BadInput, LedgerError
from editledger.experiments.auditing import audit_entry
from editledger.experiments.registry import frozen_entry, frozen_kind
from editledger.experiments.views import teller_of, view
from editledger.pages.site import SiteWriter
from editledger.record.audit import audit_links
from editledger.record.held_out import HeldOut
from editledger.record.log import Ledger, records
from editledger.record.overview import Pool, overview
from editledger.record.redaction import without_paths
from editledger.record.runs import Planned
from editledger.record.view import View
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
    links = audit_links(ledger)
    views = []
    with SiteWriter(root) as writer:
        for name, record in ledger.items():
            problems = audit_entry(record) + links.get(name, [])
            try:
                own = view(record, problems)
                writer.add_entry(own, teller_of(own), place)
                views.append(own)
            except _MALFORMED as error:
                if not problems:
                    raise  # the entry verifies, so the fault is ours and must not pass for tampering
                cause = without_paths(f"Its record cannot be read: {type(error).__name__}: {error}")
                writer.add_unreadable(name, [*problems, cause])
        writer.add_index(overview(ledger, views, fresh_pools(ledger, views)))
    return Site(root / "index.html", writer.drawn, len(ledger) - writer.drawn, writer.failing)


def fresh_pools(ledger: Ledger, views: list[View]) -> list[Pool]:
    sound = {view.name: ledger[view.name] for view in views if view.freeze and not view.problems}
    readers: dict[str, Callable[[], list[Planned]]] = {}
    for record in sorted(sound.values(), key=lambda record: record.frozen.time):
        readers |= frozen_kind(record).pools(record, frozen_entry(record))
    if not readers:
        return []
    readable = dict(sound)
    for name in ledger.keys() - sound.keys():  # drafts and damaged entries spend tasks too, where they can be read
        with suppress(*_MALFORMED):
            HeldOut({name: ledger[name]})
            readable[name] = ledger[name]
    held_out = HeldOut(readable)
    pools = []
    for path, read in sorted(readers.items()):
        tasks = {task.content: task for task in read()}.values()
        pools.append(Pool(path, len(tasks), len(tasks) - len(held_out.spent_by_anyone(tasks))))
    return pools
