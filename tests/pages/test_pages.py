"""What the commands print, on one small ledger that holds an entry in every state."""

import json
import shutil
import subprocess
import sys
from functools import cache

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from editledger import InvalidRun
from editledger.cli import app
from editledger.execution.local import Local
from editledger.experiments.views import teller_of
from editledger.pages import console, markdown
from editledger.pages.blocks import Code, Facts, Prose, Span, Table, Text
from editledger.pages.story import story
from editledger.record.log import Record
from editledger.record.workspace import Workspace
from lab import CONFIRM, SCREEN, Lab, questions

TITLE = "[bold]a|b[/bold] <script>alert(1)</script> \x1b[2J"
HYPOTHESIS = (
    "It *helps* at <|channel> and `<|turn>`. <script>alert(2)</script> [here](javascript:alert(3))\n\n"
    "![picture](https://example.invalid/x.png) <img src=x onerror=alert(4)> [paper](https://example.invalid/p)\n\n"
    "```\nan open fence"
)
REPLY = "<|channel>thought <script>alert(5)</script> a|b [red]\x1b]0;x\x07\nsecond line"
GAIN = {"measure": "screen.gain", "low": 1, "high": 13}


def _replying(lab, name):
    """Runs locally, with a scorer and replies that make the edit lose every second task."""

    def generate(self, arms, requests, temperature):
        good, bad = self.tokens.encode(["the rain", REPLY])
        return [[bad if arm.startswith("edit") and i % 2 else good for arm in arms] for i in range(len(requests))]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Local, "generate", generate)
        lab.run(name)
        lab.run(name, replicate=True)


def _invalid(lab, name):
    def dead(self):
        raise InvalidRun("The arm edit is not live.")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InvalidRun):
        patch.setattr(Local, "prove_live", dead)
        lab.run(name)


@cache
def make_scene(root, model):
    lab = Lab(root, model)
    lab.write("screen.jsonl", [row | {"answers": ["rain"]} for row in questions("s", 11) + questions("fit", 1)])
    (root / "materials/text.txt").write_text("The rain fell on the garden, and the train was late.")
    shorter = {"measure": "screen.edit.tokens", "versus": "references", "change": "fraction", "high": -0.1}
    predictions = [GAIN, shorter | {"falsifier": "Replies are no shorter"}, {"measure": "pretest.damage", "low": 0}]
    pretest = {"text": "materials/text.txt"}
    lab.edit(
        "harmful", stage=[SCREEN, CONFIRM], prediction=predictions, pretest=pretest, title=TITLE, hypothesis=HYPOTHESIS
    )
    lab.sweep("harmful", sizes=["1%", "30%"], signs=[1, -1])
    lab.freeze("harmful")
    _replying(lab, "harmful")
    lab.note("harmful", "The dose was *too* large.", correction=True)

    crossing = {"measure": "screen.gain", "versus": "harmful", "low": 0}
    lab.confirmed("confirmed", author="another", prediction=[GAIN, crossing], builds_on=["harmful"])
    lab.promote("confirmed")
    lab.freeze(lab.edit("frozen", base={"generation": 1}, prediction=[GAIN], pretest={"compare": ["harmful"]}))
    lab.freeze(lab.edit("invalid", "keyed-write"))
    _invalid(lab, "invalid")
    lab.freeze(lab.assay("assay", prediction=[{"measure": "test.patch_interaction", "low": 0.0}]))
    lab.run("assay")
    lab.edit("draft", prediction=[GAIN])
    lab.withdraw(lab.assay("withdrawn"), "Overtaken.")
    (root / "ledger" / lab.entry("broken") / "entry.toml").write_text('title = "Unclosed\n')
    (root / "ledger" / lab.entry("odd") / "entry.toml").write_text("title = 2026-01-01\nedit = nan\nstage = 3\n")

    lab.freeze(lab.edit("damaged", "contrast"))
    lab.outcomes("damaged", "screen", lambda arm, i: arm == "edit")
    next(root.glob("ledger/damaged/observations/screen-edit-*")).write_text("{}\n")
    next(root.glob("ledger/damaged/observations/screen-reference2-*")).unlink()
    return lab


@pytest.fixture
def scene(tmp_path_factory, base):
    """Shared, so only to be read."""
    return make_scene(tmp_path_factory.getbasetemp() / "scene of pages", base("llama"))


@pytest.fixture
def copy(scene, tmp_path):
    own = object.__new__(Lab)
    own.root, own.model = shutil.copytree(scene.root, tmp_path / "copy"), scene.model
    return own


def told_of(view):
    return story(view, teller_of(view))


def printed(lab, *args, status=0):
    result = CliRunner().invoke(
        app, ["-C", str(lab.root), *map(str, args)], catch_exceptions=False, env={"COLUMNS": "40"}
    )
    assert result.exit_code == status
    return result.stdout


def test_every_state_is_shown_in_both_text_formats(scene):
    expected = {
        "harmful": [
            "harmful",
            "1 falsifier triggered",
            "Later correction",
            "Replicate",
            "untouched",
            "4 variants tried",
        ],
        "confirmed": ["imported", "base was not verified", "not proven live", "crosses batches", "futility"],
        "frozen": ["not yet measured", "will advance", "Near-duplicate", "Overlaps"],
        "invalid": ["no finding", "The arm edit is not live."],
        "assay": ["It shows no mechanism", "selected", "Norm mismatch", "into comma"],
        "draft": ["Not yet frozen", "+1 to +13"],
        "withdrawn": ["Overtaken."],
        "broken": ["entry.toml is not valid", "Close the quote"],
        "odd": ["entry.toml is not valid"],
        "damaged": ["fails verification", "is missing", "has changed"],
    }
    for name, phrases in expected.items():
        for text in (printed(scene, "show", name), printed(scene, "show", name, "--markdown")):
            assert [phrase for phrase in phrases if phrase not in text] == [], name
            assert str(scene.root) not in text and scene.model not in text
        assert json.loads(printed(scene, "show", name, "--json"))["name"] == name


def test_flips_are_the_tasks_that_the_measures_count(scene):
    run = scene.show("harmful").runs[0]
    assert len(run.flips) == run.measures["reference_only"].value == 6
    assert {(flip.won, flip.reference.strip(), flip.edit.strip()) for flip in run.flips} == {(False, "the rain", REPLY)}
    assert all(flip.prompt.endswith(f"{flip.task}?") for flip in run.flips)
    stopped_early = scene.show("confirmed").runs[1]
    assert len(stopped_early.flips) == stopped_early.measures["edit_only"].value < 100


def test_a_users_text_cannot_steer_the_terminal(scene):
    for text in (printed(scene, "list"), printed(scene, "show", "harmful")):
        assert "[bold]a|b[/bold] <script>alert(1)</script> \\x1b[2J" in text
        assert "\x1b" not in text and "\x07" not in text


def test_piped_hashes_and_paths_stay_whole(scene):
    text = printed(scene, "show", "harmful")
    for arm in scene.show("harmful").build["arms"].values():
        assert all(arm[part] in text for part in ("sha256", "folder", "line"))


def test_a_narrow_terminal_wraps_words_and_keeps_hashes(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "40")
    wide = Table(["name", "words"], [["[red]", "many words " * 9]])
    figures = Table(["cell", *"abcdef"], [["turn", *["0.418 → 0.228"] * 6]])
    console.draw([Text("word " * 20), Facts([("hash", Span("f" * 64, "code"))]), Code("a " * 50), wide, figures])
    text = capsys.readouterr().out
    assert "word " * 9 not in text and "many words " * 5 not in text
    assert "f" * 64 in text and "a " * 49 in text and "[red]" in text
    assert text.count("0.418 → 0.228") == 6 and text.count("turn") == 3


def test_markdown_keeps_a_users_text_as_text(scene):
    page = MarkdownIt().enable("table").render(printed(scene, "show", "harmful", "--markdown"))
    assert "<script" not in page and "<img" not in page and "\x1b" not in page
    assert "<em>helps</em> at &lt;|channel&gt; and <code>&lt;|turn&gt;</code>" in page
    assert "[here](javascript:alert(3))" in page and '<a href="https://example.invalid/p">' in page
    assert "&lt;script&gt;alert(5)&lt;/script&gt; a|b [red]\\x1b]0;x\\x07\\nsecond line</td>" in page
    assert "<h2>Timeline</h2>" in page  # the open fence swallowed nothing


@pytest.mark.parametrize("source", ["`a\n\n<b>x</b> `", "[x][r]\n\n[r]: javascript:alert(1)", "``<b>`", "\\\\<b>"])
def test_markdown_lets_no_html_or_script_link_through(scene, source):
    told = told_of(scene.show("draft"))
    told.answers = [("Why?", Prose(source)), ("What?", Text(source)), ("How?", Table(["a"], [[Span(source, "code")]]))]
    reader = MarkdownIt().enable("table")
    reader.validateLink = lambda url: True
    page = reader.render(markdown.document(told))
    assert "<b>" not in page and "href" not in page


def test_the_commands_report_what_they_found(copy, tmp_path):
    assert "ledger/next/entry.toml" in printed(copy, "new", "next", "--from", "draft", "--author", "tests")
    assert "sign_auc" in printed(copy, "fit", "draft")
    swept = printed(copy, "sweep", "draft", "--size", "1%,40%")
    assert swept.index("size 40%") < swept.index("size 1%") and "█" in swept and "2 variants tried" in swept
    tables = ["worst cell", "By kind", "moved most", "By depth band", "By stratum", "watched token", "Beside controls"]
    pretested = printed(copy, "pretest", "draft")
    assert sorted(tables, key=pretested.index) == tables
    assert "group marks" in pretested and "margin stop" in pretested
    assert next(line for line in pretested.splitlines() if line.startswith("turn@8+")).split()[1:3] == ["0", "–"]  # noqa: RUF001
    assert "OK control7: " in printed(copy, "build", "draft")
    frozen = printed(copy, "freeze", "draft")
    assert "of harmful (cosine 1.000), whose verdict was harmful" in frozen and "passes a useless edit" in frozen
    assert "Nothing was run" in printed(copy, "run", "draft", "--dry-run")
    ran = printed(copy, "run", "draft")
    assert copy.show("draft").verdict in ran and "Of 12 tasks" in ran and "Next: editledger" in ran

    files = [copy.root / "outside" / f"confirmed-screen-{arm}.jsonl" for arm in ("reference", "edit")]
    assert "solved 12 more than the reference " in printed(copy, "compare", "--reference", files[0], "--edit", files[1])
    imported = printed(copy, "import", "frozen", files[1], "--stage", "screen", "--batch", "b", "--arm", "edit")
    assert "still to import: reference, reference2, control1" in imported
    assert "tasks needed" in printed(copy, "power", "--gain", "0.05")
    assert str(tmp_path / "out") in printed(copy, "export", "confirmed", "--out", tmp_path / "out")
    assert "generation 1" in printed(copy, "promote", "confirmed")
    assert "note" in printed(copy, "note", "draft", "Seen.") and "withdrawn" in printed(copy, "withdraw", "draft")
    assert "is missing" in printed(copy, "verify", status=1)
    assert str(tmp_path / "new") in printed(copy, "init", tmp_path / "new")


def test_an_entry_is_shown_whichever_of_its_events_is_lost(copy):
    for name in ("harmful", "confirmed", "assay"):
        for event in Record(Workspace(copy.root), name).events[:-1]:
            kept = (path := copy.root / event.path).read_bytes()
            path.unlink()
            assert "fails verification" in markdown.document(told_of(copy.show(name))), event.kind
            path.write_bytes(kept)


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        (["list"], ["torch", "editledger.schema.entry", "numpy", "jinja2"]),  # typer itself imports pydantic
        (["show", "harmful"], ["torch", "numpy", "scipy", "matplotlib", "jinja2"]),
    ],
)
def test_reading_imports_nothing_heavy(scene, command, unwanted):
    line = [sys.executable, "-X", "importtime", "-m", "editledger", "-C", scene.root, *command]
    report = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    assert {row.rpartition("|")[2].strip() for row in report.splitlines()}.isdisjoint(unwanted)
