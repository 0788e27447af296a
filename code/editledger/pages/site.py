"""site: a static page for each entry, and an index. A page whose view is unchanged is not drawn again."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

from editledger.errors import BadInput, LedgerError
from editledger.pages import evidence, index
from editledger.pages.html import ASSETS, render
from editledger.pages.story import story, unreadable
from editledger.pages.words import mark
from editledger.record.environment import without_paths
from editledger.record.events import Record, records
from editledger.record.files import Json, sha256, sha256_file, write_atomic
from editledger.record.workspace import Where, Workspace, inside
from editledger.verdicts.audit import audit_entry, audit_links
from editledger.verdicts.overview import overview
from editledger.verdicts.view import View, view

_MANIFEST = "editledger-site.json"
_MALFORMED = (LedgerError, OSError, LookupError, TypeError, ValueError, AttributeError, StopIteration)
"""What a record can raise whose hashes hold but whose contents no command wrote."""

Files = dict[str, bytes]


@dataclass(frozen=True)
class Site:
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
    folder, ledger = _Folder(root), records(place)
    links, views, listings, drawn = audit_links(ledger), [], [], 0
    try:
        for name, record in ledger.items():
            problems = links.get(name, [])
            try:
                own = view(record, problems := audit_entry(record) + problems)
                data, listing = _json(own), index.listing(own)
                drawn += folder.put(f"entries/{name}", data, partial(_page, record, own, data))
                views.append(own)
            except _MALFORMED as error:
                if isinstance(error, OSError) and Path(error.filename or root).is_relative_to(root):
                    raise
                problems = [*problems, without_paths(f"Its record cannot be read: {type(error).__name__}: {error}")]
                data = _json({"name": name, "problems": problems})
                drawn += folder.put(f"entries/{name}", data, partial(_stub, name, problems, data))
                listing = index.Listing(name, name, "fails verification", mark("fails verification"))
            listings.append(listing)
        listings.sort(key=lambda listing: listing.time, reverse=True)
        sections = index.sections(overview(ledger, views))
        folder.put(
            ".",
            _json([listings, sections]),
            lambda: {"index.html": render("index.html", entries=listings, sections=sections), **_assets()},
        )
        folder.drop_stale()
    finally:
        folder.save()
    failing = sorted(listing.name for listing in listings if listing.verdict == "fails verification")
    return Site(root / "index.html", drawn, len(ledger) - drawn, failing)


def _json(value: object) -> bytes:
    return json.dumps(value, default=vars, allow_nan=False).encode()


def _page(record: Record, own: View, data: bytes) -> Files:
    raw = {there: record.workspace.path(here).read_bytes() for here, there in evidence.published(own).items()}
    return {"index.html": render("entry.html", story=story(own)), "entry.json": data, **raw}


def _stub(name: str, problems: list[str], data: bytes) -> Files:
    return {"index.html": render("entry.html", story=unreadable(name, problems)), "entry.json": data}


def _assets() -> Files:
    # Without .nojekyll, GitHub Pages would leave out an entry whose name starts with an underscore.
    return {name: (ASSETS / name).read_bytes() for name in ("style.css", "site.js")} | {".nojekyll": b""}


@cache
def _renderer() -> bytes:
    """Changes whenever the same view could be drawn differently."""
    sources = sorted([*ASSETS.parent.glob("*.py"), *ASSETS.iterdir()])
    return _json([*map(sha256_file, sources), *map(version, ("editledger", "matplotlib", "markdown-it-py"))])


class _Folder:
    """The site's folder. Its manifest says what was written, so that nothing else is ever removed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.before: dict[str, Json] = {}
        self.now: dict[str, Json] = {}
        with suppress(*_MALFORMED):
            pages = json.loads(inside(root, _MANIFEST).read_bytes())
            self.before = {page: {"key": own["key"], "files": dict(own["files"])} for page, own in pages.items()}

    def put(self, page: str, source: bytes, draw: Callable[[], Files]) -> bool:
        """Whether it had to be drawn."""
        key, was = sha256(_renderer() + source), self.before.get(page, {"key": None, "files": {}})
        if was["key"] == key and all(self._holds(f"{page}/{name}", digest) for name, digest in was["files"].items()):
            self.now[page] = was
            return False
        files = draw()
        for name, data in files.items():
            path = inside(self.root, f"{page}/{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        self.now[page] = {"key": key, "files": {name: sha256(data) for name, data in files.items()}}
        self._remove(page, {name: digest for name, digest in was["files"].items() if name not in files})
        return True

    def drop_stale(self) -> None:
        for page in self.before.keys() - self.now.keys():
            self._remove(page, self.before.pop(page)["files"])

    def save(self) -> None:
        write_atomic(inside(self.root, _MANIFEST), _json(dict(sorted((self.before | self.now).items()))))

    def _holds(self, relative: str, digest: str) -> bool:
        return not Workspace(self.root).differs(relative, digest)

    def _remove(self, page: str, files: dict[str, str]) -> None:
        for name, digest in files.items():
            if self._holds(f"{page}/{name}", digest):
                (path := inside(self.root, f"{page}/{name}").resolve()).unlink()
                with suppress(OSError):  # a folder that holds anything else stays
                    for parent in path.relative_to(self.root.resolve()).parents[:-1]:
                        (self.root / parent).rmdir()
