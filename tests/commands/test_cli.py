"""The command line as a user meets it: JSON, exit statuses, errors and the tutorial."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import editledger
from editledger import cli
from editledger.engine.updates import Updates
from editledger.execution.local import Local
from lab import ROOT, SCREEN, questions
from programme import world


@pytest.fixture
def shell(lab, monkeypatch, capsys):
    """Calls the command in this process, and gives its status, output and errors."""

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["editledger", "-C", str(lab.root), *map(str, args)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.mark.parametrize("flag", [["--json"], []])
def test_every_command_speaks_json_and_words(lab, shell, tmp_path, flag):
    lab.edit("x"), lab.confirmed("good")
    lab.edit("s", "contrast", search={"tasks": "materials/development.jsonl"})
    lab.write("development.jsonl", questions("d", 4))
    lab.write("ids.jsonl", [{"id": "one"}])
    shutil.copy(world.HERE / "agent.py", lab.root)
    harnessed = {"name": "screen", "tasks": "materials/ids.jsonl", "controls": 0, "harness": world.HARNESS}
    lab.freeze([lab.edit("outside"), lab.edit("h", stage=[harnessed])])
    outcomes = lab.write("outcomes.jsonl", [{"id": task["id"], "solved": True} for task in questions("s", 12)])
    lines = [
        "init",
        "new y --template npz",
        "policy",
        "status",
        "fit x",
        "sweep x --size 1%,0.02 --sign 1,-1",
        "pretest x",
        "build x",
        "freeze x",
        "run x --dry-run",
        "run h",
        "run x",
        "search s --trials 2",
        "transcripts h",
        "power x --gain 0.05",
        "note x Noted",
        "withdraw y",
        "promote good",
        "show x",
        "list",
        "site",
        "verify",
        "schema",
    ]
    commands = [line.split() for line in lines]
    commands += [["import", "outside", outcomes, "--stage", "screen", "--batch", "b", "--arm", "edit"]]
    commands += [["tasks", lab.root / "materials/screen.jsonl"]]
    commands += [["compare", "--reference", outcomes, "--edit", outcomes], ["export", "x", "--out", tmp_path / "out"]]
    assert {command[0] for command in commands} >= {
        c.name or c.callback.__name__ for c in cli.app.registered_commands
    } - {"server"}
    printed = {}
    for command in commands:
        status, out, errors = shell(*command, *flag)
        assert (status, bool(out)) == (0, True), (command, errors)
        printed[command[0]] = json.loads(out) if flag else out
    if flag:
        assert (
            set(printed["show"]["measures"]["screen.gain"])
            == set(printed["compare"]["measures"]["gain"])
            == {"value", "low", "high"}
        )
        assert [(row["name"], row["state"]) for row in printed["list"]][:3] == [
            ("good", "champion"),
            ("h", "done"),
            ("outside", "frozen"),
        ]
        assert printed["list"][2]["next"] == "editledger run outside"
        assert "hypothesis" in printed["schema"]["required"]
    else:
        assert lab.show("x").verdict in printed["run"]


def test_exit_statuses(lab, shell, monkeypatch):
    lab.freeze(lab.edit("x"))
    assert shell("show", "z") == (2, "", "editledger: There is no entry 'z'. Choose from: x.\n")
    assert json.loads(shell("show", "z", "--json")[1])["status"] == 2
    assert json.loads(shell("shwo", "--json")[1])["status"] == 2
    assert shell("run", "x", "--device", "nothing")[0] == shell("init", "materials/protocol.toml")[0] == 2
    assert lab.show("x").state == "frozen"
    with monkeypatch.context() as patch:
        patch.setattr(Updates, "of_arm", lambda updates, arm: [])
        assert shell("run", "x")[0] == 1

    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Local, "generate", interrupted)
    status, _, errors = shell("run", "x")
    assert status == 130 and "the same command resumes" in errors


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rank = 2", "rnak = 2", "line .*Did you mean 'rank'"),
        ("rank = 2", "rank = 'two'", "edit.rank"),
        ("rank = 2", "rank = ", "line"),
        ("max_tokens = 6", "scorer = 'contain'", "Did you mean 'contains'"),
        ("size = 0.02", "size = '0,5%'", "'0,5%' is no percentage"),
        ('layers = "1-3"', 'layers = "3-1"', "no range of layers"),
        ("screen.jsonl", "scren.jsonl", "Did you mean 'materials/screen.jsonl'"),
        ('name = "screen"', 'name = "confirm"', 'named "screen"'),
        ("materials/screen.jsonl", "materials/protocol.toml", "protocol.toml"),
        ('model = "', 'model = "/no/such', "There is no model"),
    ],
)
def test_bad_input_gets_one_sentence_and_leaves_no_half_entry(lab, shell, old, new, message):
    file = lab.root / "ledger" / lab.edit("x") / "entry.toml"
    file.write_text(file.read_text().replace(old, new))
    status, _, errors = shell("freeze", "x")
    assert status == 2 and re.search(message, errors), errors
    assert lab.show("x").state == "draft"
    assert not (lab.root / "ledger/x/record").exists()


def test_an_entry_saved_on_windows_gives_the_same_adapter(lab):
    file = lab.root / "ledger" / lab.edit("windows") / "entry.toml"
    file.write_bytes(
        b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n").replace(b'"materials/', b'"materials\\\\')
    )
    clean, windows = lab.freeze([lab.edit("clean"), "windows"])
    assert windows.build["arms"]["edit"]["sha256"] == clean.build["arms"]["edit"]["sha256"]
    lab.new("next", source="windows")
    assert lab.freeze("next")[0].spec["builds_on"] == ["windows"]


def test_new_refuses_a_taken_or_impossible_name(lab, shell):
    lab.new("x")
    assert [shell("new", name)[0] for name in ("X", "../y", "a b")] == [2, 2, 2]
    assert "writer-subspace" in shell("new", "y", "--template", "nothing")[2]
    assert [entry.name for entry in lab.list_entries()] == ["x"]


def test_an_offline_machine_gets_one_sentence(lab, tmp_path):
    lab.new("x", template="npz")
    done = lab.command("freeze", "x", env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)})
    assert (done.returncode, done.stderr) == (
        2,
        "editledger: openai-community/gpt2 is not on this machine, and the hub cannot be reached.\n",
    )


def test_reading_and_rebuilding_import_no_torch(lab):
    lab.freeze(lab.edit("x"))
    lab.run("x")
    for command in (
        ["--help"],
        ["list"],
        ["show", "x"],
        ["verify"],
        ["build"],
        ["power"],
        ["run", "x", "--dry-run", "--replicate"],
    ):
        done = lab.command(*command, env={"PYTHONPROFILEIMPORTTIME": "1"})
        assert done.returncode == 0
        assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE), command


def test_a_freeze_that_needs_only_a_known_tokenizer_imports_no_torch(lab):
    lab.freeze(lab.edit("x"))
    lab.export("x", lab.root / "materials/lora")
    for name in ("y", "z"):
        lab.edit(name, "adapter", edit={"adapter": "materials/lora"})
    lab.freeze("y")
    done = lab.command("freeze", "z", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0 and not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def with_command():
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def test_an_entrys_own_script_rebuilds_it_elsewhere(lab, tmp_path):
    lab.freeze(lab.edit("x"))
    subprocess.run(["bash", lab.root / "ledger/x/build.sh", "my out"], cwd=tmp_path, env=with_command(), check=True)
    weights = "controls/x/7/adapter_model.safetensors"
    assert (tmp_path / "my out" / weights).read_bytes() == (lab.root / weights).read_bytes()
    summed = subprocess.run(
        "sha256sum * | sha256sum", shell=True, cwd=tmp_path / "my out/edits/x", capture_output=True, text=True
    )
    assert summed.stdout[:64] == lab.show("x").build["arms"]["edit"]["sha256"]


def test_the_shell_completes_commands(lab):
    words = {"_EDITLEDGER_COMPLETE": "complete_bash", "COMP_WORDS": "editledger fr", "COMP_CWORD": "1"}
    assert (
        subprocess.run(["editledger"], env=with_command() | words, capture_output=True, text=True).stdout == "freeze\n"
    )


def test_the_tutorials_commands_run(tmp_path):
    """On the real SmolLM2, with the question files cut short: `new` keeps a user's file of the same name."""
    for name, rows in (("questions-fit.jsonl", 48), ("questions-screen.jsonl", 4)):
        (folder := tmp_path / "my-ledger/materials").mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join((ROOT / "materials" / name).read_text().splitlines(keepends=True)[:rows]))
    (folder / "ordinary-text.txt").write_text("The rain fell on the river.")
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/first-entry.md").read_text(), re.DOTALL))
    done = subprocess.run(["bash", "-euc", script], cwd=tmp_path, env=with_command(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert editledger.show("close", workspace=tmp_path / "my-ledger").measures["screen.tasks"].value == 4
    assert (tmp_path / "my-ledger/site/index.html").is_file()


def test_the_manual_shows_the_custom_recipe_that_ships():
    assert (ROOT / "code/editledger/templates/custom/recipe.py").read_text() in (ROOT / "docs/recipes.md").read_text()


def test_nothing_is_lost_when_commands_are_killed_or_the_disk_fills():
    done = subprocess.run(
        [sys.executable, ROOT / "tools/crash_check.py", "--points", "6"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "'killed': 6" in done.stdout


def test_a_scorer_starts_afresh_in_each_shard_and_a_file_that_it_leaves_open_is_whole(lab, tmp_path):
    lab.edit("x", stage=[SCREEN | {"scorer": "scorer.py:score"}])
    opening = f"log = open({str(tmp_path / 'seen')!r}, 'a')\nlog.write('loaded')\n"
    (lab.root / "ledger/x/scorer.py").write_text(f"{opening}def score(task, reply):\n    return log.write('.') > 0\n")
    lab.freeze("x")
    (tmp_path / "seen").unlink()
    assert lab.command("run", "x").returncode == 0
    assert (tmp_path / "seen").read_text() == ("loaded" + "." * 4 * 6) * 3
