"""The site's folder. A page whose view is unchanged is not drawn again."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Self

from editledger.errors import LedgerError
from editledger.pages import index
from editledger.pages.evidence import Copy, Setting
from editledger.pages.html import ASSETS, render, without_local_links
from editledger.pages.story import story, unreadable
from editledger.pages.teller import Teller
from editledger.pages.words import mark
from editledger.record.files import Json, sha256, sha256_file, write_atomic
from editledger.record.overview import Overview
from editledger.record.view import View
from editledger.record.workspace import Workspace, inside

MANIFEST = "editledger-site.json"
_FAILS = "fails verification"

Files = dict[str, bytes]


class SiteWriter:
    """Takes the entries one by one, and then the index."""

    def __init__(self, root: Path, source: str) -> None:
        self.drawn = 0
        self._source = source
        self._folder = _Folder(root)
        self._listings: list[index.Listing] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.save()

    @property
    def failing(self) -> list[str]:
        return sorted(listing.name for listing in self._listings if listing.verdict == _FAILS)

    def add_entry(self, view: View, teller: Teller, files: Callable[[], dict[str, Copy]], terms: object) -> None:
        """`terms` is whatever, beside the view, decides the files."""
        data = _json(view)
        listing = index.listing(view, teller)

        def draw() -> Files:
            copies = files()
            page = render("entry.html", story=story(view, teller, Setting(copies, self._source)))
            return {"index.html": page, "entry.json": data} | {copy.name: copy.data for copy in copies.values()}

        self.drawn += self._folder.put(f"entries/{view.name}", data + _json([terms, self._source]), draw)
        self._listings.append(listing)

    def add_unreadable(self, name: str, problems: list[str]) -> None:
        data = _json({"name": name, "problems": problems})
        files = {"index.html": render("entry.html", story=unreadable(name, problems)), "entry.json": data}
        self.drawn += self._folder.put(f"entries/{name}", data, lambda: files)
        self._listings.append(index.Listing(name, name, _FAILS, mark(_FAILS)))

    def add_index(self, overview: Overview) -> None:
        listings = sorted(self._listings, key=lambda listing: listing.time, reverse=True)
        sections = index.sections(overview)

        def draw() -> Files:
            return {"index.html": render("index.html", entries=listings, sections=sections), **_assets()}

        self._folder.put(".", _json([listings, sections]), draw)
        self._folder.drop_stale()


def single_page(view: View, teller: Teller, source: str) -> bytes:
    """An entry's page with its style and script inside it."""
    inlined = {name: (ASSETS / name).read_text(encoding="utf-8") for name in ("style.css", "site.js")}
    page = render("entry.html", story=story(view, teller, Setting(source=source)), inlined=inlined)
    return without_local_links(page.decode()).encode()


def _json(value: object) -> bytes:
    return json.dumps(value, default=vars, allow_nan=False).encode()


def _assets() -> Files:
    # Without .nojekyll, GitHub Pages would leave out an entry whose name starts with an underscore.
    return {name: (ASSETS / name).read_bytes() for name in ("style.css", "site.js")} | {".nojekyll": b""}


@cache
def renderer() -> bytes:
    """Changes whenever the same view could be drawn differently."""
    sources = sorted([*ASSETS.parents[1].rglob("*.py"), *ASSETS.iterdir()])
    return _json([*map(sha256_file, sources), *map(version, ("editledger", "matplotlib", "markdown-it-py"))])


def plain_file_hash(path: str) -> str | None:
    """None for a link, and for whatever is no file. Paths are strings, since pathlib would take most of the time."""
    if os.path.islink(path) or not os.path.isfile(path):  # noqa: PTH113, PTH114
        return None
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return sha256(file.readall())


def is_intact(root: Path) -> bool:
    """Whether every file that a site's manifest lists is as it was written."""
    pages = json.loads((root / MANIFEST).read_bytes())
    listed = ((page, *file) for page, own in pages.items() for file in own["files"].items())
    return all(plain_file_hash(f"{root}/{page}/{name}") == digest for page, name, digest in listed)


class _Folder:
    """The site's folder. Its manifest says what was written, so that nothing else is ever removed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.before: dict[str, Json] = {}
        self.now: dict[str, Json] = {}
        with suppress(LedgerError, OSError, LookupError, TypeError, ValueError, AttributeError):
            pages = json.loads(inside(root, MANIFEST).read_bytes())
            self.before = {page: {"key": own["key"], "files": dict(own["files"])} for page, own in pages.items()}

    def put(self, page: str, source: bytes, draw: Callable[[], Files]) -> bool:
        """Whether it had to be drawn."""
        key, was = sha256(renderer() + source), self.before.get(page, {"key": None, "files": {}})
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
        write_atomic(inside(self.root, MANIFEST), _json(dict(sorted((self.before | self.now).items()))))

    def _holds(self, relative: str, digest: str) -> bool:
        return not Workspace(self.root).differs(relative, digest)

    def _remove(self, page: str, files: dict[str, str]) -> None:
        for name, digest in files.items():
            if self._holds(f"{page}/{name}", digest):
                path = inside(self.root, f"{page}/{name}").resolve()
                path.unlink()
                with suppress(OSError):  # a folder that holds anything else stays
                    for parent in path.relative_to(self.root.resolve()).parents[:-1]:
                        (self.root / parent).rmdir()
