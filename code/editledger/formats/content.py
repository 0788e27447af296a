"""Identity by content, so that renaming, reordering or respacing a material does not make it fresh."""

import hashlib
import json
import re
import unicodedata

_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uac00-\ud7af\uff00-\uffef]")


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def squeeze(text: str) -> str:
    return " ".join(text.split())


def is_unspaced(character: str) -> bool:
    """Whether it is of a script in which no space marks the end of a word, or is that script's punctuation."""
    return bool(_UNSPACED.match(character))


def is_letter(character: str) -> bool:
    """A letter, digit or vowel sign of a script in which spaces mark the ends of words."""
    return bool(character) and unicodedata.category(character)[0] in "LMN" and not is_unspaced(character)
