"""A recipe, a kind of experiment and a version of the rules are each one file."""

import re
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

import editledger
import tiny
from editledger import BadInput, experiments, recipes
from editledger.experiments.edit.rules import RULES
from editledger.experiments.registry import entry_schema, frozen_entry
from editledger.record.log import records
from editledger.record.runs import Judgement
from editledger.record.workspace import Workspace
from editledger.schema.fields import Settings
from editledger.schema.measures import Measure
from lab import ROOT


@pytest.fixture
def add_file(tmp_path, monkeypatch):
    """As if the file lay in the package's own folder."""
    added = []

    def add(package, name):
        (tmp_path / name).mkdir()
        shutil.copy(tiny.DATA / f"extensions/{name}.py", tmp_path / name)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / name)])
        added.append(f"{package.__name__}.{name}")

    yield add
    for module in added:
        sys.modules.pop(module, None)


def test_one_file_adds_a_recipe_with_its_material_schema_and_description(lab, add_file):
    (lab.root / "materials/sample.txt").write_text("The train was late")
    lab.edit("x", "last-word", edit={"sample": "materials/sample.txt", "layers": "2-3"})
    with pytest.raises(BadInput, match="There is no recipe 'last-word'"):
        lab.freeze("x")
    add_file(recipes, "last_word")
    [frozen] = lab.freeze("x")
    assert "materials/sample.txt" in frozen.freeze["materials"]
    assert frozen.build["arms"]["edit"]["matrices"] == 4
    assert lab.run("x")[0].verdict
    assert "at a text&#x27;s last word" in (lab.site().index.parent / "entries/x/index.html").read_text()
    assert "LastWord" in entry_schema()["$defs"]


def test_one_file_adds_a_kind_of_experiment(lab, base, add_file):
    add_file(experiments, "surprise")
    (lab.root / "materials/sentence.txt").write_text("The train was late")
    assay = {"kind": "surprise", "sentence": "materials/sentence.txt", "limit": 1.0}
    lab.freeze(lab.entry("x", assay=assay, prediction=[{"measure": "nats", "low": 1}]))
    [view] = lab.run("x")
    tokens = [2, *tiny.tokenizer().encode("The train was late")]
    expected = -tiny.plain_log_probs(tiny.plain(base("llama")), tokens)[range(len(tokens) - 1), tokens[1:]].sum()
    assert view.measures["nats"].value == pytest.approx(float(expected), abs=1e-4)
    assert (view.verdict, view.state, view.predictions[0].outcome) == ("surprising", "done", "held")
    assert lab.verify().ok
    assert "The sentence costs" in (lab.site().index.parent / "entries/x/index.html").read_text()


def test_a_new_measure_in_later_rules_leaves_earlier_results_valid(lab, monkeypatch):
    lab.freeze(lab.edit("earlier"))
    lab.outcomes("earlier", "screen", lambda arm, i: arm == "edit")
    latest = RULES[max(RULES)]

    def judge(evidence):
        outcome = latest.judge(evidence)
        if isinstance(outcome, Judgement):
            return replace(outcome, measures=outcome.measures | {"novelty": Measure(1)})
        return outcome

    with monkeypatch.context() as patch:
        patch.setitem(RULES, max(RULES) + 1, SimpleNamespace(judge=judge, measure_names=latest.measure_names))
        lab.freeze(lab.edit("later"))
        assert "screen.novelty" in lab.outcomes("later", "screen", lambda arm, i: arm == "edit").measures
        assert "screen.novelty" not in lab.show("earlier").measures
        for workspace in (lab.root, ROOT, tiny.DATA / "ledger-format-1"):
            assert editledger.verify(workspace=workspace).problems == []
    with pytest.raises(BadInput, match="rules of a newer editledger"):
        lab.verify()


def defaults_taken(value, place=""):
    if isinstance(value, Settings):
        unset = type(value).model_fields.keys() - value.model_fields_set - {"search"}  # no run reads that
        yield from (f"{place}.{key}" for key in unset)
        value = vars(value)
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from defaults_taken(item, f"{place}.{key}")


@pytest.mark.parametrize("folder", [ROOT, *tiny.DATA.glob("ledger-format-*")], ids=lambda folder: folder.name)
def test_a_stored_entry_takes_none_of_todays_defaults(folder):
    frozen = [record for record in records(Workspace(folder)).values() if record.freeze]
    assert frozen
    assert [key for record in frozen for key in defaults_taken(frozen_entry(record), record.name)] == []


def test_nothing_outside_the_experiments_asks_which_kind_an_entry_is():
    asking = re.compile(r"""\.assay\b(?!\()|[=!]= ["'](assay|npz)["']|get\(["']assay["']\)|NpzEntry|EditEntry""")
    package = ROOT / "code/editledger"
    files = [
        file for file in package.rglob("*.py") if file.relative_to(package).parts[0] not in ("experiments", "recipes")
    ]
    assert [file.name for file in files if asking.search(file.read_text())] == []
