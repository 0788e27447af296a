"""site: a static page for each entry and an index, or one entry as one file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from editledger.errors import BadInput, LedgerError
from editledger.experiments.auditing import audit_entry
from editledger.experiments.disclosure import Disclosure
from editledger.experiments.privacy import Privacy
from editledger.experiments.programme import Programme
from editledger.experiments.views import teller_of, view
from editledger.experiments.waiting import waiting
from editledger.pages.site import SiteWriter, single_page
from editledger.pages.unchanged import LastSite
from editledger.record.audit import audit_links
from editledger.record.files import write_atomic
from editledger.record.log import Ledger, records
from editledger.record.overview import Queued, overview
from editledger.record.policy import policy_record, recorded_policy, with_policy
from editledger.record.redaction import without_paths
from editledger.record.workspace import Where, Workspace

_MALFORMED = (LedgerError, LookupError, TypeError, ValueError, AttributeError, StopIteration)
"""What a record can raise whose contents no command wrote."""


@dataclass(frozen=True)
class Site:
    """What `site` wrote."""

    index: Path
    """The page to open."""
    drawn: int
    kept: int
    """Both count entries' pages."""
    failing: list[str]
    """The entries that are marked as failing verification."""


def site(entry: str | None = None, *, out: Where | None = None, source: str = "", workspace: Where = ".") -> Site:
    """Verify every entry, and write the site to `out`, or to site/ in the workspace.

    With `entry`, write its page alone, as one file. `source` is the web address at which readers find the workspace.
    """
    place = Workspace.find(workspace)
    name = place.entry_name(entry) if entry else None
    target = Path(out).resolve() if out else place.path(f"{name}.html" if name else "site")
    if any(target.is_relative_to(place.root / data) for data in ("ledger", "materials", "edits", "controls")):
        raise BadInput(f"{out} lies among the workspace's data. Name another place for the site.")
    if source and (not source.startswith(("http://", "https://")) or "@" in urlsplit(source).netloc):
        raise BadInput("--source is published, so give a web address with no user or password in it.")
    is_page = target.suffix.lower() in (".html", ".htm") and not target.is_dir()
    if name and not is_page:
        raise BadInput(f"One entry is written as one file. Give --out a name such as {name}.html.")
    if is_page and not name:
        raise BadInput("A whole site is a folder. For one file, name the entry: editledger site ENTRY --out FILE.html")
    return _one_page(place, name, target, source) if name else _whole_site(place, target, source)


def _one_page(place: Workspace, name: str, file: Path, source: str) -> Site:
    ledger = records(place)
    record = ledger[name]
    problems = audit_entry(record) + audit_links(with_policy(place, ledger)).get(name, [])
    own = Disclosure(record, Privacy(place, ledger)).view(view(record, problems, Programme(place, ledger)))
    write_atomic(file, single_page(own, teller_of(own), source))
    return Site(file, 1, 0, [name] if problems else [])


def _whole_site(place: Workspace, root: Path, source: str) -> Site:
    last = LastSite(place, root, source)
    found = last.recall()
    if found:
        return Site(root / "index.html", 0, found["entries"], found["failing"])
    ledger = records(place)
    privacy = Privacy(place, ledger)
    others = last.hashes({*_files_named(with_policy(place, ledger)), *privacy.files})
    written = _write(place, ledger, privacy, root, source)
    if recorded_policy(policy_record(place)):  # until then, its terms rest on files that no event names
        last.keep({"entries": len(ledger), "failing": written.failing}, others)
    return written


def _files_named(ledger: Ledger) -> Iterator[str]:
    for record in ledger.values():
        yield from record.freeze.materials if record.freeze else ()
        for event in record.events:
            yield from event.files


def _write(place: Workspace, ledger: Ledger, privacy: Privacy, root: Path, source: str) -> Site:
    links = audit_links(with_policy(place, ledger))
    programme = Programme(place, ledger)
    views = []
    with SiteWriter(root, source) as writer:
        for name, record in ledger.items():
            problems = audit_entry(record) + links.get(name, [])
            try:
                disclosure = Disclosure(record, privacy)
                own = disclosure.view(view(record, problems, programme))
                writer.add_entry(own, teller_of(own), disclosure.files, disclosure.terms)
                views.append(own)
            except _MALFORMED as error:
                if not problems:
                    raise  # the entry verifies, so the fault is ours and must not pass for tampering
                cause = without_paths(f"Its record cannot be read: {type(error).__name__}: {error}")
                writer.add_unreadable(name, [*problems, cause])
        lines = waiting(programme, [*views]) if views else []
        queue = [Queued(line.entry, line.stage, line.reason) for line in lines]
        writer.add_index(overview(ledger, views, programme.pools(), queue))
    return Site(root / "index.html", writer.drawn, len(ledger) - writer.drawn, writer.failing)
