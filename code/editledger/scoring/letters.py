"""Which of a prompt's lettered options a reply chooses."""

import re
from collections.abc import Mapping
from string import ascii_uppercase

from editledger.formats.replies import last_boxed
from editledger.scoring.numbers import without_typesetting
from editledger.scoring.words import bare, has_phrase, normalised, plain

# Before a word in lower case, A is the article and I the pronoun, unless that word is a verb or a link.
_CAPITAL = r"(?![AI] (?!is\b|and\b|or\b|because\b)[a-z\d])([A-Z])(?![A-Za-z\d+#]|['.-][A-Za-z])"
_LETTER = rf"(?:\(([A-Za-z])\)|\[([A-Z])\]|{_CAPITAL}|([a-z])(?:\)|\.?\s*\Z))"
_ANNOUNCED = re.compile(
    rf"(?i:\b(?:answer|choice|option)(?: is:?| would be|:)|\u7b54\u6848[\u662f:]+)\s*(?i:option )?{_LETTER}"
    r"(?P<hedge>,? (?:or|and) \(?[A-Z]\b)?"
)
_OPENING = re.compile(r"\s*(?:\(([A-Za-z])\)|([A-Za-z])[.):](?![A-Za-z])|([A-Za-z]) *(?:\n|\Z))(?! ?(?:or|and|is)\b)")
_REJECTED = re.compile(r"\b[Nn]ot (?:option )?\(?[A-Z]\b\)?|\(?\b[A-Z]\)? is (?:wrong|incorrect|not)\b")
_MENTION = re.compile(rf"\(([A-Z])\)|(?<![A-Za-z\d.'\u00b0-]){_CAPITAL}")


def _letter(found: re.Match[str]) -> str:
    return next(filter(None, found.groups())).upper()


def chosen_letter(reply: str, options: Mapping[str, str]) -> str | None:
    """None where the reply names no option, or several with nothing to tell which it means."""
    text = without_typesetting(normalised(last_boxed(reply) or reply)).replace("*", "").replace("$", "")
    text = _REJECTED.sub("", text)
    letters = set(options or ascii_uppercase)
    announced = [found for found in _ANNOUNCED.finditer(text) if _letter(found) in letters]
    if announced:
        return None if announced[-1]["hedge"] else _letter(announced[-1])

    mentioned = set(map(_letter, _MENTION.finditer(text))) & letters
    opening = _OPENING.match(text)
    if opening and _letter(opening) in letters:
        recites_the_options = _letter(opening) == "A" and re.search(r"(?<!\S)\(?B[.)]", text)
        return None if recites_the_options else _letter(opening)
    if not mentioned:
        words = plain(reply)
        quoted = {letter: bare(option) for letter, option in options.items() if has_phrase(words, bare(option))}
        # "New York" also holds the option "York".
        longest = max(quoted.values(), key=len, default="")
        mentioned = {letter for letter, option in quoted.items() if option == longest or option not in longest}
    return mentioned.pop() if len(mentioned) == 1 else None
