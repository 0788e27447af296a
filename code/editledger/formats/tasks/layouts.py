"""The rows of a task file that is no ordinary table: wrapped in an object, headerless, or a list of prompts."""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path

from editledger.errors import BadInput
from editledger.formats.rows import Row, column_name, is_blank
from editledger.formats.tables import DELIMITED, HEADER_WITHIN, NoHeader, ending, object_row, read_rows, read_text
from editledger.formats.tasks.columns import USUAL
from editledger.formats.tasks.task import IDS, JUDGED, SHOWN

_OWN = ("id", *SHOWN[:5], *JUDGED, *SHOWN[5:], "instance_id", "group")
_OTHERS = ("continuation", "text", "sentence", "option1", "endings", "ctx", *USUAL["prompt"], *USUAL["answers"])
_WRAPPERS = ("examples", "data", "tasks", "questions", "prompts", "items", "instances", "rows")
_MMLU = ("question", "a", "b", "c", "d", "answer")


def task_rows(path: Path, named: Collection[str] = ()) -> list[Row]:
    """`named` are the columns that the author says the file has."""
    known = [*_OWN, *(column_name(name) for name in named)]
    if ending(path) in DELIMITED:
        text = read_text(path)
        if rows := _mmlu_rows(path, text):
            return rows
        if ending(path) == ".txt" and not is_blank(text) and not _has_header(text, known):
            lines = enumerate(text.split("\n"), 1)
            return [Row(path, number, {"prompt": line.rstrip()}) for number, line in lines if not is_blank(line)]
    try:
        rows = list(read_rows(path, [*known, *_OTHERS], bare="prompt"))
    except NoHeader as error:
        raise BadInput(f'{error} Or name your own with columns = {{ prompt = "...", answers = "..." }}.') from None
    return _unwrapped(rows[0]) if len(rows) == 1 else rows


def _has_header(text: str, known: Collection[str]) -> bool:
    """A prompt may well begin "Answer, in one word", so one familiar word is not enough."""
    sure = {*known} - {*JUDGED, "good", "bad", "group"}
    for line in text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]:
        names = {column_name(cell.strip('" ')) for cell in re.split("[,;\t]", line)}
        familiar = names.intersection([*known, *_OTHERS])
        if names & sure or len(familiar) > 1 or names <= set(USUAL["prompt"]):
            return True
    return False


def _mmlu_rows(path: Path, text: str) -> list[Row]:
    """A question, four options and a letter on each row below any title, so that none is a header."""
    for delimiter in ",;\t":
        rows: list[Row] = []
        spaced = bool(re.match(f"[^\n]*{delimiter} [A-D] *(\n|$)", text))
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        line = 1
        try:
            for cells in reader:
                while cells and is_blank(cells[-1]):
                    cells.pop()
                if len(cells) == len(_MMLU) and cells[-1].strip() in ("A", "B", "C", "D"):
                    rows.append(Row(path, line, dict(zip(_MMLU, cells, strict=True))))
                elif not rows and (len(cells) > 1 or line > HEADER_WITHIN):
                    break
                elif rows and cells:
                    raise csv.Error
                line = reader.line_num + 1
        except csv.Error:
            if len(rows) > 1:
                raise BadInput(
                    f"{path}, line {line}: the rows above are a question, four options and a letter from A to D, "
                    "and this one is not. Correct it, or remove it."
                ) from None
            continue
        if rows:
            return rows
    return []


def _unwrapped(row: Row) -> list[Row]:
    """The list inside a file's only object, such as BIG-Bench's `examples`."""
    lists = [name for name in _WRAPPERS if isinstance(row.cells.get(name), list) and row.cells[name]]
    if not lists or row.first(*IDS, *SHOWN, *USUAL["prompt"]):
        return [row]
    items = enumerate(row.cells[lists[0]], 1)
    rows = [object_row(row.path, number, item, f"`{lists[0]}` item", bare="prompt") for number, item in items]
    instructions = row.text("task_prefix")
    return [item.with_cells({"context": instructions.strip()}) for item in rows] if instructions else rows
