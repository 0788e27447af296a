"""The names that public task files give their columns."""

from collections.abc import Collection, Mapping

from editledger.errors import BadInput, suggest
from editledger.formats.rows import Row, column_name, is_blank
from editledger.formats.tasks.task import RENAMED, SHOWN

USUAL = {
    "prompt": ("question", "problem", "query", "instruction", "input", "inputs", "question_stem", "goal"),
    "context": ("context", "passage", "body"),
    "answers": (
        *("final_answer", "correct_answer", "best_answer", "answerkey", "answer_key", "target", "targets"),
        *("ground_truth", "gold", "expected", "expected_answer", "ideal", "solution", "reference", "output", "label"),
    ),
    "choices": ("options",),
}
"""For each of our columns, other names in the order of preference."""


def usual_columns(row: Row, given: Mapping[str, str], reserved: Collection[str] = ()) -> dict[str, str]:
    """The author's names, and a usual one for each column that the row would otherwise lack."""
    for ours, theirs in given.items():
        if column_name(theirs) not in row.cells and row.reach(theirs) is None:
            advice = suggest(column_name(theirs), row.cells)
            raise BadInput(f"{row.where}: `columns` takes `{ours}` from {theirs!r}, which the row lacks. {advice}")

    taken = {column_name(theirs) for theirs in (*given.values(), *reserved)}
    if "instruction" in row.cells:
        taken.add("output")  # Alpaca's is one good reply among many, and no answer to look for
    present = {*row.cells, *given}
    wanted = []
    if not present & {*SHOWN, "continuation"} - {"choices"}:
        wanted += ["prompt", "context"] if "choices" in present else ["prompt", "context", "choices"]
    if not present & {"answer", "answers", "correct", "good", "sentence_good", "continuation"}:
        wanted.append("answers")
    found = {}
    for ours in wanted:
        names = [name for name in USUAL[ours] if name in row.cells and name not in taken]
        if ours == "answers":
            names = [name for name in names if _could_be_answers(row.cells[name])]
        if names:
            found[ours] = names[0]
    if "prompt" not in found and not present.intersection(SHOWN):
        found = {}  # there is no question for the other columns to belong to
    return found | dict(given)


def _could_be_answers(cell: object) -> bool:
    values = cell if isinstance(cell, list) else [cell]
    return not any(isinstance(value, dict | list) for value in values)


def renamed(row: Row, columns: Mapping[str, str]) -> Row:
    """The row with our names beside its own."""
    if not columns:
        return row
    cells = {ours: row.reach(theirs) for ours, theirs in columns.items()}
    cells = {ours: value for ours, value in cells.items() if not is_blank(value)}
    if "prompt" in columns and "prompt" not in cells and not row.first("prompt", "messages"):
        raise row.missing(column_name(columns["prompt"]), "Fill it in, or remove the row.")
    if "answers" in cells:
        cells["answer"] = None
        if not columns["answers"].lower().endswith("s"):  # a singular name holds one answer
            cells["answer"], cells["answers"] = cells["answers"], None
    if "prompt" in cells or "context" in cells:
        cells[RENAMED] = True
    return row.with_cells(cells)


def is_renamed(row: Row) -> bool:
    """Whether the prompt is a question from another column. A file's own `prompt` is complete as it stands."""
    return RENAMED in row.cells
