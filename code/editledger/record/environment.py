"""What an event says about the machine that wrote it."""

import platform
import re
from importlib.metadata import version

from editledger.record.files import Json

_PACKAGES = (
    "editledger",
    "torch",
    "transformers",
    "tokenizers",
    "peft",
    "bitsandbytes",
    "safetensors",
    "numpy",
)


def environment(**found: object) -> Json:
    machine = {"python": platform.python_version(), "platform": f"{platform.system()} {platform.machine()}"}
    return {**machine, **found, "packages": {name: version(name) for name in _PACKAGES}}


def without_paths(message: str) -> str:
    """An error's text with each absolute path cut to its last part, since records are shared."""
    message = re.sub(r"""(['"])(?:/|[A-Za-z]:\\)[^'"\n]*[/\\]""", r"\1", message)
    return re.sub(r"(?<![\w:/.])(?:[A-Za-z]:\\|/)(?:[^\s/\\]+[/\\])+", "", message)
