"""What a reader learns from the pages of the shipped entries, checked against their raw rows."""

import json
import re
import shutil
from functools import cache

import pytest
from test_pages import copy, scene, told_of  # noqa: F401
from test_site import browser, page  # noqa: F401

import editledger
from editledger.experiments.edit.pretest.judgement import damage
from editledger.experiments.edit.schema import PretestSettings
from editledger.pages.blocks import plain
from editledger.pages.markdown import document
from lab import CONFIRM, ROOT, SCREEN

# ruff: noqa: F811

SHIPPED = [
    "close-subspace",
    "close-keyed-write",
    "close-keyed-write-2",
    "npz-gpt2",
    "npz-smollm2",
    "comma-contrast",
    "comma-contrast-2",
]


@cache
def _published(root):
    for part in ("materials/frozen", *(f"ledger/{name}" for name in SHIPPED)):
        shutil.copytree(ROOT / part, root / part)
    site = editledger.site(workspace=root)
    assert not site.failing
    return site.index.parent


@pytest.fixture
def shipped(tmp_path_factory):
    return _published(tmp_path_factory.getbasetemp() / "shipped")


@cache
def view_of(name):
    return editledger.show(name, workspace=ROOT)


def brief_of(view):
    return {question: plain(answer) for question, answer in told_of(view).brief}


def section_of(view, title):
    return document(told_of(view)).partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def wins_in(name, stage):
    """The reference's row on each task that only the edit solved."""
    files = ROOT.glob(f"ledger/{name}/observations/{stage}-0*")
    rows = {(row["task"], row["arm"]): row for file in files for row in map(json.loads, file.read_text().splitlines())}
    return [
        row for (task, arm), row in rows.items() if arm == "reference" and rows[task, "edit"]["solved"] > row["solved"]
    ]


def test_an_edit_that_was_not_promoted_says_why_with_its_bad_news():
    view = view_of("close-keyed-write")
    said = brief_of(view)
    assert said["Is it champion?"].startswith("No.") and "not shown to beat chance" in said["Is it champion?"]
    assert "direction p 0.112, too high" in said["Would chance have done as well?"]
    assert "ends within 40 tokens" in said["Did it help?"] and "layers 20 to 29" in said["What changed?"]
    assert "2 fewer right answers" in said["What did it cost?"] and "No guardrail" in said["What did it cost?"]
    assert "Any direction under the same key would do" in told_of(view).finding


def test_a_confirmed_edit_says_whether_it_is_champion():
    assert brief_of(view_of("comma-contrast"))["Is it champion?"].startswith("Yes.")
    said = brief_of(view_of("comma-contrast-2"))
    assert said["Is it champion?"].startswith("No.") and "champion is now comma-contrast" in said["Is it champion?"]
    assert "all 19 placebos" in said["Would chance have done as well?"] and "(limit +5%)" in said["What did it cost?"]


def test_a_right_answer_that_ran_too_long_is_called_so():
    view = view_of("close-keyed-write")
    for run in view.runs:
        wins = wins_in(view.name, run.stage)
        long = {row["task"] for row in wins if row["behaviours"]["correct"]}
        assert {flip.task for flip in run.flips if flip.won and flip.unsolved == "right, but over budget"} == long
    assert f"In {len(long)} of its {len(wins)} wins" in brief_of(view)["Did it help?"]
    assert "**failed**" not in section_of(view, "Tasks that flipped")


def test_a_gain_that_is_all_of_one_kind_is_shown_as_such():
    assert {row["task"].rpartition("-")[2] for row in wins_in("comma-contrast", "confirm")} == {"bare"}
    assert "All the gain is on tasks whose id suffix is “bare”" in brief_of(view_of("comma-contrast"))["Did it help?"]
    assert "| bare | 64 | +12 |" in section_of(view_of("comma-contrast"), "Confirmation")
    assert "whose kind is “no comma”" in brief_of(view_of("comma-contrast-2"))["Did it help?"]


@pytest.mark.parametrize("name", ["close-keyed-write", "close-subspace"])
def test_a_correction_stands_at_the_figure_that_it_corrects(name):
    table, after = re.search(r"(\| arm .*?)\n\n(.*?)\n", section_of(view_of(name), "Screen"), re.S).groups()
    assert "sentences (mean) †" in table and table.count("†") == 1 and "leaves out the last sentence" in after
    assert "†" not in section_of(view_of(name), "Confirmation")


def test_a_sweep_marks_the_chosen_variant_and_explains_its_damage(shipped):
    view = view_of("close-keyed-write")
    sweep = section_of(view, "Sweep")
    [chosen] = [line for line in sweep.splitlines() if "chosen" in line]
    assert "sign 1, size 1%" in chosen and "runs only one control" in sweep
    cells = [cell for cell in view.pretest["details"]["cells"] if cell["judged"]]
    alone = [cell | {"arms": {arm: cell["arms"][arm] for arm in ("edit", "control1")}} for cell in cells]
    assert f"| {max(damage(cell, PretestSettings()) for cell in alone):.2f} |" in chosen
    assert re.search(
        r'-13\.017</td><td><span class="counterbar"', (shipped / f"entries/{view.name}/index.html").read_text()
    )


def test_controls_and_diagnostics_are_called_what_they_are(copy):
    assert "7 random controls of the same size were built, of which the screen runs 3" in document(
        told_of(view_of("close-subspace"))
    )
    assert "on the check split" in section_of(view_of("close-subspace"), "The tensors")
    assert "nothing checks it" in section_of(view_of("comma-contrast"), "The tensors")
    copy.edit("own", "custom")
    (recipe := copy.root / "ledger/own/recipe.py").write_text(
        recipe.read_text()
        + "\n_fit = fit\n\n\ndef fit(study):\n    return Fit(_fit(study).directions, {'loss': 0.5})\n"
    )
    copy.fit("own")
    tensors = section_of(copy.show("own"), "The tensors")
    assert "| loss | 0.5 |" in tensors and "check split" not in tensors


def test_a_behaviours_heading_says_how_it_was_summed_up(lab):
    lab.freeze(lab.edit("x", "contrast", stage=[SCREEN | {"behaviours": {"steps": "sum"}}, CONFIRM | {"limit": 100}]))
    lab.outcomes("x", "screen", lambda arm, i: arm == "edit", steps=lambda arm, i: 2)
    view = lab.outcomes("x", "confirm", lambda arm, i: False, steps=lambda arm, i: 2)
    assert "steps (sum)" in section_of(view, "Screen") and "steps (mean)" in section_of(view, "Confirmation")


def test_a_tampered_champion_is_called_neither_champion_nor_confirmed(copy):
    for name in set(copy.root.glob("ledger/[!.]*")) - {copy.root / "ledger/confirmed"}:
        shutil.rmtree(name)
    next(copy.root.glob("ledger/confirmed/observations/confirm-edit-*")).write_text("{}\n")
    index = copy.site().index
    row = re.search(r'<tr data-name="confirmed".*?</tr>', index.read_text(), re.S)[0]
    assert "champion" not in row.lower() and "fails verification" in row
    assert "No edit has been promoted" not in index.read_text() and '"good">champion' not in index.read_text()
    assert "· fails verification</title>" in (index.parent / "entries/confirmed/index.html").read_text()


def test_a_notebook_shows_a_view_as_its_summary(scene):
    summary = scene.show("harmful")._repr_html_()
    assert "Did it help?" in summary and "No, it did harm." in summary
    assert "&lt;script&gt;" in summary and "<script" not in summary and "<style" not in summary


@pytest.mark.parametrize("name", ["close-keyed-write", "close-keyed-write-2", "comma-contrast-2"])
def test_a_phone_shows_the_five_answers_first_and_keeps_tables_and_plots_legible(page, shipped, name):
    page.goto((shipped / f"entries/{name}/index.html").as_uri())
    answers = page.locator(".brief p")
    last = answers.last.bounding_box()
    assert answers.count() == 5 and last["y"] + last["height"] <= 800
    assert page.locator(".answers").bounding_box()["y"] < page.locator(".opening svg").bounding_box()["y"]
    sizes = "texts => texts.map(text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a)"
    assert min(page.eval_on_selector_all("svg text", sizes)) >= 11
    assert page.locator(".wide:not([tabindex])").count() == 0
    arms = page.locator("#screen .wide").first
    before = arms.locator("td").first.bounding_box()["x"]
    arms.evaluate("table => table.scrollLeft = 200")
    assert arms.evaluate("table => table.scrollLeft") > 0 and arms.locator("td").first.bounding_box()["x"] == before
    assert (
        page.locator("#predictions td code").first.evaluate("name => getComputedStyle(name).overflowWrap") != "anywhere"
    )


def test_guardrails_the_race_and_breakdowns_are_plotted(shipped):
    plots = re.findall(r'<svg role="img".*?</svg>', (shipped / "entries/comma-contrast-2/index.html").read_text(), re.S)
    for words in ("multiple of the margin", "placebos, the closest first", ">no comma<"):
        assert any(words in plot for plot in plots), words


def test_the_index_shows_the_programme_and_sets_two_entries_side_by_side(page, shipped):
    page.goto((shipped / "index.html").as_uri())
    assert "+9.38%" in page.inner_text("#champions") and "comma-contrast-2" in page.inner_text("#queue")  # 12 of 128
    assert "not-specific" in page.locator("#gains svg").first.text_content()
    assert page.locator("[data-name=comma-contrast] .champion").count() == page.locator(".champion").count() == 1
    page.fill("[name=search]", "community/GPT-2")
    assert page.inner_text("output") == "3 of 7"
    for name in ("comma-contrast", "comma-contrast-2"):
        page.check(f"input[value={name}]")
    page.reload()
    left, right = page.locator("#pair > div").all()
    assert "solved 12 more" in left.inner_text() and "solved 7 more" in right.inner_text()
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
