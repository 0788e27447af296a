"""The numbers in a text, as exact values. Anything more than a number is left to `formulas`."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from editledger.formats.content import is_letter

_SCALES = {"%": "0.01", "percent": "0.01", "thousand": "1e3", "million": "1e6", "billion": "1e9"}
_DECIMAL = r"(?:\d{1,3}(?:,\d{2,3}){0,8},\d{3}(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_EXPONENT = r"[{(]?[-+]?\d{1,3}(?!\.?\d)[})]?"
_NUMBER = re.compile(
    rf"""(?=[-\d.\\])(?P<sign>-[$\u00a3\u00a5\u20ac\u20b9]?)?
    (?: (?:(?P<whole>\d{{1,3}})\ ?)? \\frac\{{(?P<over>-?\d+(?:\.\d+)?)\}}\{{(?P<under>\d+(?:\.\d+)?)\}}
      | (?:(?P<mixed>\d{{1,3}})\ )? (?P<top>\d+)/(?P<bottom>\d+)(?![.,]?\d)
      | (?P<decimal>{_DECIMAL})
        (?: (?:e|\ ?(?:x|\u00d7|\*|\\times|\\cdot)\ ?10\^)(?P<tens>{_EXPONENT}) | \^(?P<power>{_EXPONENT}) )?
    )
    (?:\ ?(?P<scale>%|(?:percent|thousand|million|billion)\b))?""",
    re.VERBOSE | re.IGNORECASE,
)
_TYPESETTING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\{,\}|,\\!|(?<=\d)\\,(?=\d{3}(?!\d))", ","),
        (r"(?<=\d) (?=0\d\d(?!\d))", ","),
        (r"\\([$%])", r"\1"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac ?(\d)(\d)", r"\\frac{\1}{\2}"),
        (r"\^\{?\\circ\}?", "\u00b0"),
        (r"\\(?:text|textbf|mathbf|mathrm|mbox)\{([^{}]*)\}", r" \1"),
        (r"\\[,;! ]", " "),
    )
]
_SMALL = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = dict(zip(f"{_SMALL} {_TENS}".split(), [*range(20), *range(20, 100, 10)], strict=True))
_SPELT = re.compile(
    rf"(?:\A|\b(?:is|are|has|have) |: )[\s*]*((?:(?:{_TENS.replace(' ', '|')})[- ])?(?:{'|'.join(_WORDS)}))"
    r"(?: (?!hundred|thousand|dozen|half|third|quarter)[a-z]+s)?[\s*.!]*\Z"
)
_UNIT_POWER = re.compile(r"[^\W\d]\^[{(]?\Z")
_LONGEST_POWER = 20  # digits of a base that is raised


@dataclass(frozen=True)
class Number:
    """One number in a text."""

    written: Fraction
    scale: Fraction
    """What a percent sign or a word such as million multiplies it by."""
    start: int
    end: int

    def equals(self, other: "Number") -> bool:
        """50% is 0.5, and also the 50 of an answer that leaves its unit out."""
        if _close(self.written * self.scale, other.written * other.scale):
            return True
        return 1 in (self.scale, other.scale) and _close(self.written, other.written)


def _close(x: Fraction, y: Fraction) -> bool:
    """A fraction that no decimal can write equals one that is right to six figures."""
    if x == y:
        return True
    endless = [pow(10, value.denominator.bit_length(), value.denominator) != 0 for value in (x, y)]
    if endless[0] == endless[1] or 1 in (x.denominator, y.denominator):
        return False
    return abs(x - y) < min(abs(x), Fraction(1)) / 200_000


def without_typesetting(text: str) -> str:
    """LaTeX that changes only how a number looks, as in 3{,}400 or 5\\text{ cm}, is taken out."""
    if "\\" in text or "{" in text or " 0" in text:
        for pattern, replacement in _TYPESETTING:
            text = pattern.sub(replacement, text)
    return text


def numbers_in(text: str) -> list[Number]:
    """The text is normalised. The 2 of H2O or of m^2 is no number, and the dash of 3-4 no sign."""
    return [number for found in _NUMBER.finditer(text) if (number := _number(text, found))]


def spelt_out(text: str) -> Number | None:
    """A number under a hundred in English words, where it is all that the text says, or follows its last verb."""
    found = _SPELT.search(text[-80:].lower())
    if not found:
        return None
    value = sum(_WORDS[word] for word in re.split("[- ]", found[1]))
    return Number(Fraction(value), Fraction(1), 0, len(text))


def last_number(text: str) -> Number | None:
    candidates = (_number(text, found) for found in reversed(list(_NUMBER.finditer(text))))
    return next(filter(None, candidates), None)


def _number(text: str, found: re.Match[str]) -> Number | None:
    start = found.start()
    before = text[start - 1 : start] if start else ""
    negative = bool(found["sign"]) and not (is_letter(before) or before in (")", "%", "-"))
    if found["sign"] and not negative:
        start = found.end("sign")
    elif is_letter(before) or _UNIT_POWER.search(text[max(0, start - 3) : start]):
        return None
    value = _value(found)
    if value is None:
        return None
    scale = _SCALES.get((found["scale"] or "").lower())
    return Number(-value if negative else value, Fraction(scale or 1), start, found.end())


def _exact(digits: str | None) -> Fraction:
    return Fraction(Decimal((digits or "0").replace(",", "")))  # int() refuses thousands of digits


def _value(found: re.Match[str]) -> Fraction | None:
    if not found["decimal"]:
        denominator = _exact(found["under"] or found["bottom"])
        if not denominator:
            return None
        return _exact(found["whole"] or found["mixed"]) + _exact(found["over"] or found["top"]) / denominator
    value = _exact(found["decimal"])
    if found["tens"]:
        return value * Fraction(10) ** int(found["tens"].strip("{}()"))
    if found["power"] and value:
        return value ** int(found["power"].strip("{}()")) if len(found["decimal"]) <= _LONGEST_POWER else None
    return value
