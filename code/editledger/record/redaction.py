"""The one redaction for whatever a program, a server or an author puts into a record that will be shared."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from editledger.record.files import cache_folder

KEY = "EDITLEDGER_API_KEY"
_SHORTEST_SECRET = 8
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|_PASS|_PWD|_AUTH)(_|\d|$)", re.I)
_KNOWN_KEYS = re.compile(r"(?<![\w-])(?:sk-[\w-]{8,}|hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|AKIA[A-Z0-9]{16})")
# A value after a word that announces a secret. It must hold a digit, or "the password is missing" would count.
_ANNOUNCED = re.compile(
    r"""(?:api[-_ ]?key|secret|passw(?:or)?d|(?:--|auth[-_]|access[-_]|hf[-_])token|bearer)["']?[\s=:,]{1,4}["']?"""
    r"(?P<value>(?=[\w.+/-]{0,80}\d)[\w.+/-]{8,}=*)",
    re.I,
)
_URL_PASSWORD = re.compile(r"://[^\s/:@]{1,80}:(?P<value>[^\s/@$]{1,200})@")
_ADDRESS = re.compile(r"\b[a-z][a-z0-9]{0,15}://[^\s'\"<>]+|\b\d{1,3}(\.\d{1,3}){3}\b(:\d+)?")


def literal_keys(text: str) -> list[str]:
    """What is a secret by its look, or is one of this process's."""
    found = [value for value in _own_secrets() if len(value) >= _SHORTEST_SECRET and value in text]
    found += _KNOWN_KEYS.findall(text)
    return found + [match["value"] for match in _URL_PASSWORD.finditer(text)]


def announced_secrets(text: str) -> list[str]:
    """Values such as the one in `--api-key VALUE`."""
    return [match["value"] for match in _ANNOUNCED.finditer(text)]


def _own_secrets() -> list[str]:
    found = []
    for name, value in os.environ.items():
        shortest = 1 if name == KEY else _SHORTEST_SECRET
        if _SECRET_NAME.search(name) and len(value.strip()) >= shortest:
            found.append(value.strip())
    return found


def without_secrets(text: str) -> str:
    secrets = {*_own_secrets(), *literal_keys(text), *announced_secrets(text)}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "<secret>")
    return text


def without_paths(text: str) -> str:
    """With each absolute path cut to its last part."""
    text = re.sub(r"""(['"])(?:/|[A-Za-z]:\\)[^'"\n]*[/\\]""", r"\1", text)
    return re.sub(r"(?<![\w:/.])(?:[A-Za-z]:\\|/)(?:[^\s/\\]+[/\\])+", "", text)


def scrubbed(text: str, *, address: str | None = None, folders: Iterable[Path] = ()) -> str:
    """Without secrets, any URL or IPv4 address, the host of `address`, or absolute paths."""
    text = without_secrets(_ADDRESS.sub("<address>", text))
    host = re.search(r"(?:^|[/@])([\w.-]+|\[.+\])(?::\d+)?(?:/(?!/)|$)", address or "")
    if host:
        text = re.sub(rf"(?<![\w.-]){re.escape(host[1])}(?![\w-])(:\d+)?", "<address>", text)
    # A space would hide where a path ends, so the folders that are known go first.
    return without_paths(without_folders(text, folders))


def without_folders(text: str, folders: Iterable[Path]) -> str:
    """With a dot in place of each of them, of the cache and of the home folder."""
    known = [str(folder) for folder in (*folders, cache_folder(), Path.home()) if len(folder.parts) > 1]
    for folder in sorted(known, key=len, reverse=True):
        text = re.sub(rf"{re.escape(folder)}(?![\w-])", ".", text)
    return text
