"""Each mistake in a TOML file gets one plain sentence, at its line."""

from typing import Literal

import pytest
from pydantic import model_validator

from editledger.errors import BadInput
from editledger.experiments.edit.schema import EditEntry
from editledger.formats.toml import load_toml, read_toml
from editledger.schema.fields import Settings


class Count(Settings):
    pattern: str = ""
    aggregate: Literal["sum", "mean"] = "sum"

    @model_validator(mode="after")
    def _closed(self):
        if self.pattern == "(":
            raise ValueError("The pattern opens a bracket. Close it.")
        return self


class Stage(Settings):
    tasks: str
    behaviours: dict[str, str | Count] = {}


class Entry(Settings):
    title: str = ""
    limit: int | str = 0
    edit: EditEntry.model_fields["edit"].rebuild_annotation() | None = None
    stage: list[Stage] = []


def read(tmp_path, text):
    (path := tmp_path / "entry.toml").write_bytes(text.encode())
    return read_toml(path, Entry)


def test_a_file_saved_on_windows(tmp_path):
    assert read(tmp_path, '\ufefftitle = """\r\né\r\n"""\r\n').title == "é\n"
    assert load_toml(tmp_path / "entry.toml") == {"title": "é\n"}


STAGE = '[[stage]]\ntasks = "a"\n'
CONTRAST = '[edit]\nrecipe = "contrast"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('titel = "a"', "line 1: `titel` is not a known key. Did you mean 'title'?"),
        (
            'title = """\nzzz = 1\n"""\nzzz = 1',
            "line 4: `zzz` is not a known key. Choose from: title, limit, edit, stage.",
        ),
        (CONTRAST + "layer = 1", "line 3: `edit.layer` is not a known key. Did you mean 'layers'?"),
        (CONTRAST + "assay = true", "line 3: `edit.assay` is true. Write text in quotes."),
        ("limit = [1]", "line 1: `limit` is [1]. Write a whole number or text in quotes."),
        ('[edit]\nrecipe = "costum"', "line 2: `edit.recipe`: There is no recipe 'costum'. Did you mean 'custom'?"),
        ('[edit]\nrecipie = "keyed"', "line 1: `edit.recipe` is missing. Is `recipie` meant to be it?"),
        ('\nedit = {recipe = "keyed-write", ridge = 0}', "line 2: `edit.ridge` is 0. Write a number above 0."),
        (STAGE + "[[stage]]", "line 3: `stage[1].tasks` is missing. Add it."),
        (
            STAGE + '[[stage]]\ntask = "b"',
            "line 4: `stage[1].task` is not a known key. Did you mean 'tasks'?",
        ),
        (
            STAGE * 2 + '[stage.behaviours.calls]\npatern = "x"',
            "line 6: `stage[1].behaviours.calls.patern` is not a known key. Did you mean 'pattern'?",
        ),
        (
            STAGE + 'behaviours.n.aggregate = "x"',
            "line 3: `stage[0].behaviours.n.aggregate` is 'x'. Write 'sum' or 'mean'.",
        ),
        (
            STAGE + 'behaviours.n = {pattern = "("}',
            "line 3: `stage[0].behaviours.n`: The pattern opens a bracket. Close it.",
        ),
    ],
)
def test_one_sentence_for_one_mistake(tmp_path, text, message):
    with pytest.raises(BadInput) as refusal:
        read(tmp_path, text)
    assert str(refusal.value) == f"{tmp_path / 'entry.toml'}, {message}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ntitle = hello", "line 2: `title = hello` is not valid TOML.*quotes"),
        ('title = "a"\ntitle = "b"', "line 2: .*Give each key once"),
        ('title = "C:\\models"', "line 1: .*single quotes"),
        ('[stage]\ntasks = "a"', "line 1: `stage` is a single table.*double brackets"),
        ("titel = 1\n[[stage]]", "line 1: `titel`.*\n.*line 2: `stage"),
        pytest.param("a = " + "[" * 10**5, "100 levels", id="deep array"),
        pytest.param("a." * 10**5 + "a = 1", "100 levels", id="deep key"),
        pytest.param("#" * 5 * 2**20, "limit of 4 MiB", id="large"),
    ],
)
def test_other_refusals(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, text)
