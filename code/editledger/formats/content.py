"""Identity by content, so that renaming, reordering or respacing a material does not make it fresh."""

import hashlib
import json


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def squeeze(text: str) -> str:
    return " ".join(text.split())
