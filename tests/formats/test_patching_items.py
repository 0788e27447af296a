"""Patching items, as people write them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from editledger import BadInput
from editledger.formats.patching_items import read_items
from lab import write_lines

ROW = {"id": "a", "split": "dev", "clean": "Rome is in", "corrupt": "Oslo is in", "answer": "Italy", "foil": "Norway"}


def read(folder, **changes):
    return read_items(write_lines(folder / "items.jsonl", [ROW | changes, ROW | {"id": "b", "split": "test"}]))[0]


@pytest.mark.parametrize(
    ("changes", "answer", "foil"),
    [
        ({}, " Italy", " Norway"),
        ({"answer": " Italy"}, " Italy", " Norway"),
        ({"clean": "Rome is in ", "answer": " Italy "}, " Italy", " Norway"),
        ({"clean": "It costs:", "answer": "$5", "foil": "nothing"}, " $5", " nothing"),
        ({"clean": "From 1732 to 17", "answer": 45, "foil": 12}, "45", "12"),
        ({"answer": ",", "foil": "."}, ",", "."),
        ({"clean": "罗马在", "answer": "意大利", "foil": "挪威"}, "意大利", "挪威"),
        ({"clean": "She was un", "answer": "happy", "foil": "sad", "joiner": "none"}, "happy", "sad"),
    ],
)
def test_an_answer_and_its_foil_join_the_prompt_alike_and_as_in_running_text(tmp_path, changes, answer, foil):
    item = read(tmp_path, **changes)
    assert (item.answer, item.foil) == (answer, foil)
    assert not item.clean.text.endswith(" ")


words = st.text("ab [é語:", min_size=1, max_size=8).filter(lambda text: "[[" not in text + "[" and text == text.strip())


@given(words, words, words)
def test_marks_leave_the_text_and_their_spans_find_it(tmp_path_factory, before, inside, after):
    marked = f"{before} [[who:{inside}]] {after}"
    prompt = read(tmp_path_factory.getbasetemp(), clean=marked, corrupt="[[who:x]]").clean
    assert prompt.text == f"{before} {inside} {after}"
    assert prompt.text[slice(*prompt.spans["who"])] == inside


@pytest.mark.parametrize("marked", ["To [[who: old Rome ]] by", "To[[who: old Rome]] by", "To [[who:old Rome ]]by"])
def test_spaces_inside_a_mark_neither_join_words_nor_double(tmp_path, marked):
    prompt = read(tmp_path, clean=marked, corrupt="[[who:x]]").clean
    assert (prompt.text, prompt.spans) == ("To old Rome by", {"who": (3, 11)})


def test_other_brackets_stay_text(tmp_path):
    assert (
        read(tmp_path, clean=r"x = [[1, 2]] or \[[Category:Cities]]").clean.text
        == "x = [[1, 2]] or [[Category:Cities]]"
    )


def test_a_spreadsheets_file_gives_the_same_item(tmp_path):
    lines = ["Capitals", "", "ID;Split;Clean;Corrupt;Answer;Foil", "a;Dev;Rome is in;Oslo is in;Italy;Norway", ";;;;;"]
    (tmp_path / "items.csv").write_text("\r\n".join([*lines, "b;TEST;x;y;z;w"]), "utf-8-sig")
    assert read_items(tmp_path / "items.csv")[0] == read(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"corrupt": "Rome is in "}, "line 1: `clean` and `corrupt` are the same text"),
        ({"foil": " Italy"}, "`answer` and `foil` are both"),
        ({"foil": ""}, "`foil` is empty"),
        ({"split": "train"}, "`split` is 'train'"),
        ({"split": "test"}, "no item has the `split` dev"),
        ({"id": "b"}, "`id` 'b' is already on line 1"),
        ({"clean": "[[city:Rome]] is in"}, "do not both mark city"),
        ({"clean": "[[city:Rome is in"}, "unfinished span"),
        ({"clean": "[[city:Rome]] is [[city:in]]"}, "that name is taken"),
        ({"clean": "Rome is [[last:in]]"}, "that name is taken"),
    ],
)
def test_a_slip_is_named(tmp_path, changes, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, **changes)
