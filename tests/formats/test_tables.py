"""Tables as people save them read like clean ones, and the rest is refused with its line."""

import csv
import json
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from editledger.commands.tasks import tasks
from editledger.errors import BadInput
from editledger.formats.families import read_families
from editledger.formats.outcomes import read_outcomes
from editledger.formats.pairs import read_pairs
from editledger.formats.tables import MOST_BYTES, read_rows, read_text
from editledger.formats.tasks import read_tasks
from editledger.formats.transcripts import read_transcripts

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
COLUMNS = ("id", "max_tokens")


def read(tmp_path, name, text):
    path = tmp_path / name
    path.write_bytes(text.encode())
    return list(read_rows(path, COLUMNS))


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("t.csv", "id,max_tokens\n007,40\n", 2),
        ("t.CSV", "\ufeffid,max_tokens\r\n007,40\r\n", 2),
        ("t.csv", "id,max_tokens\r007,40", 2),
        ("t.csv", "sep=;\nid;max_tokens\n007;40,0\n", 3),
        ("t.csv", " ID \t Max Tokens\n007\t 40\n", 2),
        ("t.tsv", "id\tmax_tokens\n007\t4.0E+01\n", 2),
        ("t.csv", "Tasks, by id,\nid,,\n\nid,max_tokens,,\n,,\n007,40,,\n\n", 6),
        ("t.csv", "id,max_tokens\n007,40\n\ufeffID,max_tokens\n", 2),
        ("t.csv", ",id,max_tokens\n0,007,40\n", 2),
        ("t.csv", 'id, max_tokens\n"007", "40"\n', 2),
        ("t.jsonl", '\ufeff\r\n{"ID": "007", "Max tokens": 40.0}\r\n\r\n', 2),
        ("t.ndjson", '{"id": "007", "max_tokens": "40"}', 1),
        ("t.json", '[\n\n  {"id": "007",\n "max_tokens": 40}\n]\n', 3),
    ],
)
def test_ordinary_files_read_alike(tmp_path, name, text, line):
    [row] = read(tmp_path, name, text)
    assert (row.label("id"), row.integer("max_tokens"), row.line) == ("007", 40, line)


def test_a_line_separator_inside_json_text_ends_no_row(tmp_path):
    rows = read(tmp_path, "t.jsonl", '{"id": "a\u2028b\x85c"}\n{"id": 7}\n')
    assert [(row.label("id"), row.line) for row in rows] == [("a\u2028b\x85c", 1), ("7", 2)]


def test_a_cell_may_be_long_and_span_lines(tmp_path):
    rows = read(tmp_path, "t.csv", f'id,max_tokens\r\n"{"語" * 200_000}\r\nb",1\r\nc,2\r\n')
    assert [(row.label("id")[-3:], row.line) for row in rows] == [("語\nb", 2), ("c", 4)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "", "has no rows"),
        ("t.csv", "id,max_tokens\n", "has no rows"),
        ("t.json", "[]", "has no rows"),
        ("t.xlsx", "PK", "Save it as .csv"),
        ("t.csv", "a,b\n1,2\n", "no header.*id, max_tokens"),
        ("t.csv", "id,ID\n1,2\n", "line 1: two columns are named `id`"),
        ("t.csv", "id,max_tokens\na,1\nb, c,2\n", "line 3: the row has 3 cells.*quotes"),
        ("t.csv", 'id,max_tokens\n"a,1\nb,2\n', "line 2: a quoted cell"),
        ("t.jsonl", '{"id": 1}\n{"id": 2\n{"id": 3}\n', "line 2: this row is not valid JSON"),
        ("t.jsonl", '{"id": 1}\n{"id": 2, "id": 3}\n', "line 2: .*`id`"),
        ("t.json", '[{"id": 1},\n', "line 2: this row is not valid JSON"),
        ("t.json", '[{"id": 1}]\n[{"id": 2}]', "line 2: more follows"),
        ("t.jsonl", '{"id": 1}\n"a"\n', "line 2: 'a' is not an object"),
        pytest.param("t.jsonl", '{"id": ' + "[" * 101 + "]" * 101 + "}", "100 levels", id="deep"),
        pytest.param("t.jsonl", '{"id": ' + "[" * 10**6, "100 levels", id="bottomless"),
        pytest.param("t.jsonl", '{"id": ' + "1" * 10**5 + "}", "digits", id="endless"),
    ],
)
def test_refusals_name_the_place(tmp_path, name, text, message):
    with pytest.raises(BadInput, match=f"{name}.*{message}"):
        read(tmp_path, name, text)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_refused(tmp_path, encoding):
    (path := tmp_path / "t.csv").write_text("id\ncafé\n", encoding=encoding)
    with pytest.raises(BadInput, match="Save the file as UTF-8"):
        read_text(path)


def test_absent_and_oversized_files_are_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    for name, message in (
        ("huge.csv", "limit of 4,096 MiB"),
        ("absent", "does not exist"),
        (".", "not a file"),
    ):
        with pytest.raises(BadInput, match=message):
            read_text(tmp_path / name)
    (tmp_path / "huge.csv").unlink()


def test_reading_imports_nothing_heavy():
    modules = ", ".join(f"editledger.formats.{name}" for name in ("toml", "outcomes", "transcripts", "pairs"))
    code = f"import sys, {modules}; assert not {{'pydantic', 'numpy', 'torch'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


cells = st.text("ab ,;\t\"'\n|é語\u2028", max_size=8).map("x{}x".format)


@seeded
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, table, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=delimiter).writerows([COLUMNS, *table])
    assert [tuple(row.cells.values()) for row in read_rows(path, COLUMNS)] == table


def slots(value):
    """Every (container, key) inside a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


CALL = {"role": "assistant", "reasoning": "r", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
USER = {"role": "user", "content": [{"type": "text", "text": "t"}]}
SPEC = {"created": "2025-01-01", "task": "t", "dataset": {"sample_ids": [1]}, "config": {"epochs": 1}}
SOUND_ROWS = [
    {"question": "q", "answer": "#### 1", "context": "c"},
    {"question": "q", "a": "x", "b": "y", "answer": "A"},
    {"question": "q", "options": ["x", "y"], "answer": 1},
    {
        "question": {"stem": "q", "choices": [{"label": "A", "text": "x"}, {"label": "B", "text": "y"}]},
        "answerKey": "A",
    },
    {"task_prefix": "p", "examples": [{"input": "q", "target_scores": {"x": 1, "y": 0}}]},
    {"ctx_a": "a", "ctx_b": "b", "activity_label": "c", "endings": ["x", "y"], "label": 1},
    {"sentence": "a _ b", "option1": "x", "option2": "y", "answer": 1},
    {"prompt": "p", "continuation": "c"},
    {"instruction": "i", "input": "x", "output": "o", "history": [["a", "b"]], "system": "s"},
    {
        "conversations": [{"from": "human", "value": "a"}, {"from": "function_call", "value": {"name": "f"}}],
        "tools": [{}],
    },
    {"history": [{"role": "user", "content": "a", "tool_call_ids": ["c"]}, CALL]},
    {"a": {"resolved": True, "cost": 1}},
    {"generated": ["a"], "no_apply": [], "resolved": ["a"]},
    {"doc_id": 0, "metrics": ["word_perplexity"], "word_perplexity": [-1, 2], "doc": {"a": 1}},
    {"id": "a", "messages": [USER], "answers": ["x"], "max_tokens": 3, "group": "g"},
    {"prompt": "p", "choices": ["a", "b"], "correct": 1},
    {
        "task": "a",
        "request": {"messages": [USER], "tools": [{}]},
        "response": {"choices": [{"message": CALL}]},
    },
    {"task": "a", "prompt_ids": [1], "reply_ids": [2]},
    {"id": "a", "solved": 1, "sample": 0, "error": False, "tokens": 3, "positive": "p", "negative": "n"},
    {"resolved_ids": ["a"], "unresolved_ids": [], "empty_patch_ids": [], "error_ids": ["b"]},
    {"doc_id": 0, "filter": "none", "metrics": ["acc"], "acc": 1, "doc_hash": "h"},
    {"eval": SPEC, "status": "error", "samples": [{"id": 1, "epoch": 1, "scores": {"s": {"value": "C"}}}]},
]


@pytest.mark.parametrize("sound", SOUND_ROWS)
def test_no_wrong_value_anywhere_gives_a_traceback(tmp_path, sound):
    path = tmp_path / "rows.jsonl"
    readers = (tasks, read_tasks, read_transcripts, read_pairs, read_families, lambda path: read_outcomes([path]))
    for wrong in None, True, -1, 0.5, 10**400, float("nan"), "", "x", "\ud800", [], [[]], {}, {"a": []}:
        for index in range(len(list(slots(sound)))):
            row = json.loads(json.dumps(sound))
            container, key = list(slots(row))[index]
            container[key] = wrong
            path.write_text(json.dumps(row))
            for reader in readers:
                with suppress(BadInput):
                    reader(path)
