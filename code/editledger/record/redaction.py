"""Text from servers and harnesses, made fit for a record that will be shared."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from editledger.record.environment import without_paths
from editledger.record.files import cache_folder

KEY = "EDITLEDGER_API_KEY"
_SECRET = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
_ADDRESS = re.compile(r"\b[a-z][a-z0-9]{0,15}://[^\s'\"<>]+|\b\d{1,3}(\.\d{1,3}){3}\b(:\d+)?")


def scrubbed(text: str, *, address: str | None = None, folders: Iterable[Path] = ()) -> str:
    """Without this process's secrets, any URL or IPv4 address, the host of `address`, or absolute paths."""
    for name, value in os.environ.items():
        if _SECRET.search(name) and len(value := value.strip()) >= (1 if name == KEY else 8):
            text = text.replace(value, "<secret>")
    text = _ADDRESS.sub("<address>", text)
    if host := re.search(r"(?:^|[/@])([\w.-]+|\[.+\])(?::\d+)?(?:/(?!/)|$)", address or ""):
        text = re.sub(rf"(?<![\w.-]){re.escape(host[1])}(?![\w-])(:\d+)?", "<address>", text)
    # A space would hide where a path ends, so the folders that are known go first.
    for folder in sorted(map(str, (*folders, cache_folder(), Path.home())), key=len, reverse=True):
        text = re.sub(rf"{re.escape(folder)}(?![\w-])", ".", text) if len(folder) > 1 else text
    return without_paths(text)
