"""The result that a reply to a maths problem arrives at, and whether it is the answer."""

import re
from functools import lru_cache

from editledger.formats.replies import last_boxed
from editledger.scoring.formulas import same_formula
from editledger.scoring.numbers import Number, last_number, numbers_in, spelt_out, without_typesetting
from editledger.scoring.words import bare, normalised

_ANNOUNCED = re.compile(
    r"(?:####(?! *\d+[.):] +[\w*])|\banswer(?: is:?|\**:))[ *]*(?=[-$\d\\(\u00a3\u20ac])",  # but no numbered heading
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"\n|[.;!](?:\s|\Z)|, (?=[a-z]{2})|\s(?:because|since|as|for|after|when)\s|\s\((?=[a-z]{2})")
_TYPESET = re.compile(
    r"\$\$([^$]{1,1000})\$\$|\\\[(.{1,1000}?)\\\]|\\\((.{1,1000}?)\\\)"
    r"|(?<!\\)\$(?! )([^$\n]{1,1000})(?<![ \\])\$(?!\d)",
    re.DOTALL,
)
_SYMBOLS = re.compile(r"\\(?:sqrt|frac|pi|infty|log|ln|sin|cos|tan|binom)|[\u221a\u03c0\u221e]|\^")
_BEFORE_A_NUMBER = re.compile(r"\s*(?:[a-z] ?= ?|rs\.? ?|usd ?)?[$\u00a3\u00a5\u20ac\u20b9]? ?", re.IGNORECASE)
_UNIT = re.compile(r"(?:\s*\u00b0[CF]?|\s*(?!pi\b)[^\W\d]{2,}(?:\^\{?[23]\}?)?|\s+[mgshlL](?:\^\{?[23]\}?)?|/[a-z]+)")
_WORD = re.compile(r"(?<![\\A-Za-z{])(?!sqrt|sin|cos|tan|log)[A-Za-z]{3,}|\b(?:is|be|of|to|it|at|by|in|as|[Ss]o|It)\b")
_MORE_THAN_A_NUMBER = re.compile(r"\d:0|0[nxyz]\b")  # 10:30 and 2x, with 0 in the number's place
_CLOCK = re.compile(r"\b\d{1,2}:[0-5]\d\b")
_AS_LATEX = [
    (r"\u221a(\d+|\w)", r"\\sqrt{\1}"),
    (r"(?:\u221a|(?<!\\)sqrt)\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"\u03c0", r"\\pi "),
]


def as_quantity(text: str) -> Number | None:
    """The number, if the text is one number with at most a currency and a unit."""
    text = without_typesetting(normalised(text)).strip().removesuffix(".")
    if len(text) > 1 and text[0] == text[-1] == "$":
        text = text[1:-1]
    number = last_number(text)
    if number is None or not _BEFORE_A_NUMBER.fullmatch(text[: number.start]):
        return None
    return None if _UNIT.sub("", text[number.end :]).strip() else number


@lru_cache(maxsize=4096)
def wanted_number(answer: str) -> Number | None:
    """An answer's number: that which it is, or the last one in its sentence. A formula has none."""
    quantity = as_quantity(answer)
    if quantity or not _WORD.search(answer) or _SYMBOLS.search(answer) or _CLOCK.search(answer):
        return quantity
    return last_number(without_typesetting(normalised(answer)))


def is_mathematical(answer: str) -> bool:
    """Whether it has a number or a formula in it, and so could be matched."""
    return bool(re.search(r"[\d\\^+=/*\u221a\u03c0\u221e]|\A[a-zA-Z]\Z", normalised(answer)))


def arrives_at(reply: str, answer: str) -> bool:
    wanted = wanted_number(answer)
    result = _result(normalised(reply), wanted is not None)
    given = result if isinstance(result, Number) else as_quantity(result)
    if wanted and given:
        return wanted.equals(given)
    if isinstance(result, Number) or not result.strip():
        return False
    clock = _CLOCK.search(answer)
    if clock:  # as ratios, 10:30 and 1:03 would be equal
        return _CLOCK.findall(result)[-1:] == [clock[0]]
    if bare(without_typesetting(result)) == bare(without_typesetting(answer)):
        return True
    return same_formula(_latex(normalised(answer)), _latex(result))


def _latex(formula: str) -> str:
    for pattern, replacement in _AS_LATEX:
        formula = re.sub(pattern, replacement, formula)
    return formula.strip(" .$*")


def _result(reply: str, numeric: bool) -> Number | str:
    """What the reply boxes, or else announces as its answer, or else states last."""
    boxed = last_boxed(reply)
    if boxed:
        return boxed.rpartition("=")[2] if numeric else boxed
    announced = _announced(reply)
    reply = announced or reply

    spans = list(_TYPESET.finditer(reply))
    if spans and not re.search(r"\d", reply[spans[-1].end() :]):
        formula = next(filter(None, spans[-1].groups()))
        if not numeric:
            return formula
        if re.search(r"\d|\\", formula) and not _WORD.search(without_typesetting(formula)):
            return re.split(r"=|\\approx", formula)[-1]
    if not numeric:
        return _last_formula(reply)

    text = without_typesetting(reply)
    number = last_number(text)
    if number is None:
        return spelt_out(text) or ""
    if announced and re.search(r"\d,? or \W?\d", text) and not numbers_in(text)[0].equals(number):
        return ""  # two guesses are no answer
    if announced and "=" not in text and not re.search(r"\d ?[-+*/x\u00d7] ?\d", text):
        number = numbers_in(text)[0]  # "The answer is 12 legs on 3 cats"
    before = re.split(r"[\s=]", text[: number.start])[-1]
    after = re.split(r"\s", text[number.end :], maxsplit=1)[0]
    around = f"{before}0{after}"
    if _SYMBOLS.search(around if "\\" in around else _UNIT.sub("", around)) or _MORE_THAN_A_NUMBER.search(around):
        return before + text[number.start : number.end] + after
    return number


def _announced(reply: str) -> str | None:
    """The rest of the last sentence that announces an answer, unless it only begins the working."""
    announcements = list(_ANNOUNCED.finditer(reply))
    if not announcements:
        return None
    sentence, *rest = _SENTENCE_END.split(reply[announcements[-1].end() :], maxsplit=1)
    goes_on_working = "=" in "".join(rest) and as_quantity(sentence.strip(" *")) is None
    return None if goes_on_working else sentence


def _last_formula(text: str) -> str:
    """The last stretch between words that has mathematics in it."""
    stretches = [part for piece in re.split(r"\n|\.\s|:\s", text) for part in _WORD.split(piece)]
    return next((part.strip(" ,") for part in reversed(stretches) if is_mathematical(part)), "")
