"""Finding a phrase in a reply as whole words, in any script."""

import re
import unicodedata

from editledger.formats.content import is_letter

_SPELLINGS = str.maketrans(
    {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2044": "/"}
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
)
_SUPERSCRIPT = re.compile("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_VULGAR_FRACTION = re.compile("(?<=\\d)[\u00bc-\u00be\u2150-\u215e]")
_DIGIT_GROUP = re.compile("(?<=\\d)[\u00a0\u2009\u202f](?=\\d{3}(?!\\d))")
_NUMBER_BEFORE = re.compile(r"(\d[.,/]|(?<![\w.])[-.])\Z")
_NUMBER_AFTER = re.compile(r"[.,/]\d")
_BOLD = re.compile(r"(?<!\w)\*\*([^*\n]+)\*\*")
_WRAPPING = " *_`\"'\u300c\u300d\u00ab\u00bb"
_STOPS = ".!\u3002\u0964\u06d4"


def normalised(text: str) -> str:
    """With one spelling for each character. A power stays a power, and 2½ stays two and a half."""
    if text.isascii():
        return text
    text = _SUPERSCRIPT.sub(r"^\g<0>", _VULGAR_FRACTION.sub(r" \g<0>", _DIGIT_GROUP.sub(",", text)))
    return unicodedata.normalize("NFKC", text).translate(_SPELLINGS)


def plain(text: str) -> str:
    """Normalised, without regard to case, spacing and bold type."""
    return " ".join(_BOLD.sub(r"\1", normalised(text)).casefold().split())


def bare(text: str) -> str:
    """Plain, and without emphasis, quotes or a final stop."""
    words = plain(text)
    return words.lstrip(_WRAPPING).rstrip(_WRAPPING + _STOPS) or words


def has_phrase(text: str, phrase: str) -> bool:
    """Both are plain. The phrase must not be part of a longer word or number."""
    start = text.find(phrase) if phrase else -1
    while start >= 0:
        end = start + len(phrase)
        if not _joined_before(text[max(0, start - 2) : start], phrase) and not _joined_after(
            phrase, text[end : end + 2]
        ):
            return True
        start = text.find(phrase, start + 1)
    return False


def _joined_before(before: str, phrase: str) -> bool:
    if phrase[0].isdigit() and _NUMBER_BEFORE.search(before):
        return True
    return is_letter(phrase[0]) and is_letter(before.removesuffix("_")[-1:])


def _joined_after(phrase: str, after: str) -> bool:
    if phrase[-1].isdigit() and _NUMBER_AFTER.match(after):
        return True
    if not is_letter(phrase[-1]):
        return False
    return is_letter(after.removeprefix("_")[:1]) or after.startswith(("++", "#"))
