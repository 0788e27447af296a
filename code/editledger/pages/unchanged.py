"""Whether a site is still what its workspace would give. Every byte is hashed, and no file's time is trusted."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from editledger.pages.site import MANIFEST, is_intact, plain_file_hash, renderer
from editledger.record.files import Json, cache_folder, sha256, sha256_json, write_atomic
from editledger.record.policy import POLICY_FILE
from editledger.record.workspace import Workspace

_TREES = ("ledger", "materials/frozen")


class LastSite:
    """What `site` last found for one workspace and folder. It is kept in the cache, and `verify` never reads it."""

    def __init__(self, workspace: Workspace, root: Path, source: str) -> None:
        """Make it before the ledger is read, so that a change during the reading counts as a change."""
        self._workspace, self._root = workspace, root
        self._memo = cache_folder() / "sites" / f"{sha256_json([str(workspace.root), str(root)])[:32]}.json"
        files = sorted(file for tree in _TREES for file in _files_under(f"{workspace.root}/{tree}"))
        hashes = [plain_file_hash(file) for file in files]
        self._readable = None not in hashes  # what a link leads to can change unseen
        served = bool(os.environ.get("EDITLEDGER_SERVER"))  # an entry's next command depends on it
        self._key = sha256_json([sha256(renderer()), source, served, files, hashes, self.hashes([POLICY_FILE])])

    def hashes(self, paths: Iterable[str]) -> dict[str, str | None]:
        """Of files outside the ledger and its snapshots, such as a pool that may grow."""
        others = {path for path in paths if not path.startswith(tuple(f"{tree}/" for tree in _TREES))}
        return {path: plain_file_hash(os.path.realpath(self._workspace.root / path)) for path in sorted(others)}

    def recall(self) -> Json | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            kept = json.loads(self._memo.read_bytes())[self._key]
            manifest = plain_file_hash(f"{self._root}/{MANIFEST}")
            same = self._readable and manifest == kept["site"] and self.hashes(kept["others"]) == kept["others"]
            if same and is_intact(self._root):
                return dict(kept["found"])
        return None

    def keep(self, found: Json, others: dict[str, str | None]) -> None:
        kept = {"found": found, "others": others, "site": plain_file_hash(f"{self._root}/{MANIFEST}")}
        with suppress(OSError):
            write_atomic(self._memo, json.dumps({self._key: kept}).encode())


def _files_under(folder: str) -> Iterator[str]:
    with suppress(FileNotFoundError), os.scandir(folder) as listed:
        for entry in listed:
            if entry.is_dir(follow_symlinks=False):
                yield from _files_under(entry.path)
            elif entry.name != ".lock":
                yield entry.path
