"""The table of known shapes: how the rows of published benchmarks become tasks.

Winogrande, HellaSwag, ARC and MMLU take the form that lm-eval gives them, so that scores can be compared.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from editledger.formats.replies import last_boxed, listed_options
from editledger.formats.rows import Row, as_number, shown
from editledger.formats.tasks.columns import is_renamed
from editledger.formats.tasks.task import SHOWN, answers_of, choice_index, choices_in, no_prompt, right_choice

Fields = dict[str, Any]

_FINAL_LINE = re.compile(r"(?:####|\nA:) *(\S[^\n]*)\Z")
_OPTION_PREFIXES = ("", "option_", "choice_")


@dataclass(frozen=True)
class Shape:
    """One layout of rows. Both functions see a row after its columns were given our names."""

    fits: Callable[[Row], object]
    fields: Callable[[Row], Fields]
    """Those of the task's fields that the shape decides."""
    remark: str = ""


def _question(row: Row) -> str:
    """With the passage that it asks about, or the input that an instruction works on."""
    if not row.first("prompt"):
        raise no_prompt(row)
    if not is_renamed(row):
        return row.required("prompt")
    parts = [row.text("context"), row.text("prompt")]
    if row.first("instruction") and row.cells["instruction"] == row.cells["prompt"]:
        parts.append(row.text("input"))
    return "\n".join(part for part in parts if part)


def _asked(row: Row) -> Fields:
    written = row.cells.get("answers") or row.cells.get("answer")
    if isinstance(written, dict) and written:
        column = row.first("answers", "answer") or ""
        raise row.error(
            column, f'is an object. Name its part, as in columns = {{ answers = "{column}.{next(iter(written))}" }}.'
        )
    return {"prompt": _question(row)} if row.first("prompt") else {}


def _final_answer(solution: str) -> str | None:
    line = _FINAL_LINE.search(solution.strip())
    return line[1] if line else last_boxed(solution)


def _solution(row: Row) -> str:
    written = row.cells.get("answer") or row.cells.get("answers")
    return written if isinstance(written, str) else ""


def _worked(row: Row) -> Fields:
    final = _final_answer(_solution(row))
    fields = {"answers": (final,) if final else answers_of(row)}
    return fields | ({"prompt": _question(row)} if row.first("prompt") else {})


def _option_columns(row: Row) -> list[str]:
    for prefix in _OPTION_PREFIXES:
        columns = []
        for letter in ascii_uppercase.lower():
            if prefix + letter not in row.cells:
                break
            columns.append(prefix + letter)
        if len(columns) > 1:
            return columns
    return []


def _has_options(row: Row) -> bool:
    if not row.first("prompt"):
        return False
    if row.first("choices"):
        return is_renamed(row)
    key = str(row.cells.get(row.first("correct", "answer", "answers") or "", "")).strip("(). ")
    is_letter = len(key) == 1 and key.isalpha()
    if isinstance(row.cells.get("options"), list):
        return is_letter and not listed_options(str(row.cells["prompt"]))
    columns = _option_columns(row)
    if not columns or not key:
        return False
    # Columns a and b may as well be the terms of a sum.
    is_an_option = as_number(key) is None and any(row.cells[column] == key for column in columns)
    return is_letter or is_an_option or columns[0] != "a" or (is_renamed(row) and len(columns) > 3)


def _lettered(row: Row) -> Fields:
    if listed := row.first("choices", "options"):
        options = choices_in(row, listed)
    else:
        columns = _option_columns(row)
        while len(columns) > 2 and not row.first(columns[-1]):
            columns.pop()
        options = tuple(row.required(column) for column in columns)
    if not 2 <= len(options) <= len(ascii_uppercase):
        raise row.error("choices", "needs 2 to 26 options, one for each letter.")
    letters = tuple(ascii_uppercase[: len(options)])
    lines = [f"{letter}. {option}" for letter, option in zip(letters, options, strict=True)]
    prompt = "\n".join([_question(row).strip(), *lines, "Answer:"])
    return {"prompt": prompt, "choices": letters, "correct": right_choice(row, options)}


def _arc_options(row: Row) -> list[tuple[Any, Any]]:
    """Labels and texts, from the original files or from the hub's."""
    question = row.cells.get("prompt")
    match question.get("choices") if isinstance(question, dict) else row.cells.get("choices"):
        case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):
            return list(zip(labels, texts, strict=True))
        case list(options) if all(isinstance(option, dict) for option in options):
            return [(option.get("label"), option.get("text")) for option in options]
    return []


def _arc(row: Row) -> Fields:
    options = _arc_options(row)
    labels = [row.as_text("choices.label", label) for label, _ in options]
    key = row.label("answer", "answers", "correct")
    if key not in labels:
        raise row.error("answerKey", f"is {shown(key)}, which labels no choice. Use a split that has its answers.")
    question = row.cells.get("prompt")
    stem = row.as_text("question.stem", question.get("stem")) if isinstance(question, dict) else _question(row)
    return _answer_texts(row, stem, [text for _, text in options], labels.index(key))


def _big_bench(row: Row) -> Fields:
    scores = row.parsed("target_scores")
    right = [text for text, score in scores.items() if as_number(score) == 1] if isinstance(scores, dict) else []
    if len(right) != 1:
        raise row.error("target_scores", "must give exactly one choice the score 1. Correct it, or remove the row.")
    return _answer_texts(row, _question(row), list(scores), list(scores).index(right[0]))


def _answer_texts(row: Row, question: str, texts: Sequence[object], correct: int) -> Fields:
    choices = choices_in(row.with_cells({"choices": list(texts)}), "choices")
    return {"prompt": f"Question: {question}\nAnswer:", "choices": choices, "correct": correct}


def _without_markup(text: str) -> str:
    """HellaSwag keeps wikiHow's tags, such as [title] and [step]."""
    sentences = text.strip().replace(" [title]", ". ")
    return re.sub(r"\[[^\]\n]*\]", "", sentences).replace("  ", " ")


def _hellaswag(row: Row) -> Fields:
    context = row.text("ctx") or ""
    if row.first("ctx_a"):
        context = f"{row.text('ctx_a')} {(row.text('ctx_b') or '').capitalize()}"
    if row.first("activity_label"):
        context = f"{row.text('activity_label')}: {context}"
    endings = tuple(" " + _without_markup(ending) for ending in choices_in(row, "endings"))
    return {"prompt": _without_markup(context), "choices": endings, "correct": choice_index(row, "label", len(endings))}


def _winogrande(row: Row) -> Fields:
    before, blank, after = row.required("sentence").partition("_")
    if not blank or not after.strip():
        raise row.error("sentence", "needs a _ for the option, and some text after it.")
    answer = row.integer("answer")
    if answer not in (1, 2):
        raise row.error("answer", "must be 1 or 2. Use a split that has its answers.")
    options = row.required("option1"), row.required("option2")
    return {"prompt": before, "choices": options, "correct": answer - 1, "continuation": " " + after.strip()}


def _is_text(row: Row) -> bool:
    if row.first("continuation"):
        return not row.first("answer", "answers", *SHOWN[1:])
    return bool(row.first("text")) and not row.first(*SHOWN)


def _text(row: Row) -> Fields:
    column = row.first("continuation", "text") or "continuation"
    return {"prompt": row.text("prompt"), "continuation": row.required(column)}


def _of_facts(remark: str) -> Shape:
    """A facts file has been turned into such rows before any shape is asked whether it fits."""
    return Shape(lambda row: False, lambda row: _text(row) if _is_text(row) else {}, f"Read as facts: {remark}")


SHAPES = {
    "facts": _of_facts("each one's prompt and paraphrases must go on with its new target."),
    "efficacy": _of_facts("each one's own prompt must go on with its new target."),
    "paraphrases": _of_facts("each paraphrase must go on with its fact's new target."),
    "neighbours": _of_facts("each neighbour must still prefer its own answer to the fact's new target."),
    "winogrande": Shape(
        lambda row: {"sentence", "option1", "option2"} <= row.cells.keys() and not row.first(*SHOWN),
        _winogrande,
        "Read as Winogrande: each option fills the blank, and the rest of the sentence is scored after it.",
    ),
    "hellaswag": Shape(
        lambda row: row.first("endings") and row.first("ctx", "ctx_a"),
        _hellaswag,
        "Read as HellaSwag: each ending is scored after the activity and its context.",
    ),
    "arc": Shape(_arc_options, _arc, "Read as ARC: each choice's text is scored after 'Question: ...' and 'Answer:'."),
    "big-bench": Shape(
        lambda row: row.first("target_scores"),
        _big_bench,
        "Read as BIG-Bench choices: each one's text is scored after 'Question: ...' and 'Answer:'.",
    ),
    "lettered": Shape(
        _has_options,
        _lettered,
        "The options are listed by letter under the question, as for MMLU, and each letter is scored after 'Answer:'. "
        'To score their own words as the prompt\'s continuation, set shape = "plain".',
    ),
    "text": Shape(_is_text, _text, "Each text is scored as given, token by token. No reply is generated."),
    "worked": Shape(
        lambda row: _final_answer(_solution(row)),
        _worked,
        "The answers are worked solutions, of which only the final answer counts.",
    ),
    "questions": Shape(is_renamed, _asked),
    "plain": Shape(lambda row: True, lambda row: {}),
}
"""The first that fits is taken."""
