"""Conventions in the text of prompts and replies: thoughts, boxed answers and lettered options."""

import re
from collections.abc import Sequence

_THOUGHT_OPENS = re.compile(r"<think>|<thinking>|<\|channel>|\[THINK\]|<\|channel\|>analysis|<seed:think>")
_THOUGHT_CLOSES = re.compile(
    r"</think>|</thinking>|<channel\|>|\[/THINK\]|<\|channel\|>final<\|message\|>|</seed:think>"
)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_LETTER_ANSWER = re.compile(r"\(?([A-Z])[).]?")
_OPTION_LABEL = re.compile(r"(?<!\S)(?:\(([A-Za-z])\)|([A-Z])[.):](?=\s)|([a-z])\)(?=\s))")


def ends_opening_a_thought(prompt: str) -> bool:
    """Some templates open the thought themselves, so that a reply holds only its close."""
    parts = _THOUGHT_OPENS.split(prompt)
    return len(parts) > 1 and parts[-1].strip() in ("", "thought", "<|message|>")


def after_thought(reply: str, opened: bool = False) -> str | None:
    """What follows the reply's last thought, or None if that never ended. `opened` says that the prompt began one."""
    parts = _THOUGHT_CLOSES.split(reply)
    if _THOUGHT_OPENS.search(parts[-1]) or (opened and len(parts) == 1):
        return None
    return parts[-1]


def last_boxed(text: str) -> str | None:
    """The content of the last \\boxed{...}, if it is closed."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : start + brace.start()].strip()
    return None


def answer_letter(answer: str) -> str | None:
    """B, for an answer written as B, (B) or B."""
    found = _LETTER_ANSWER.fullmatch(answer)
    return found[1] if found else None


def listed_options(prompt: str) -> dict[str, str]:
    """The last run of options labelled A, B and so on, with each one's text."""
    run: list[re.Match[str]] = []
    options: list[re.Match[str]] = []
    for label in _OPTION_LABEL.finditer(prompt):
        place = ord(label[0].strip("().:").upper()) - ord("A")
        if place == 0:
            run = [label]
        elif place == len(run):
            run.append(label)
            options = run
    ends = [*(label.start() for label in options[1:]), len(prompt)]
    texts = [prompt[label.end() : end].strip().partition("\n")[0] for label, end in zip(options, ends, strict=False)]
    return {chr(ord("A") + place): text for place, text in enumerate(texts)}


def is_lettered(answers: Sequence[str], prompt: str) -> bool:
    """Whether the answers are letters of options that the prompt lists."""
    letters = set(map(answer_letter, answers))
    return bool(letters) and None not in letters and letters <= listed_options(prompt).keys()
