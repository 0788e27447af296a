"""What an event says about the machine that wrote it."""

import platform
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
