"""Every how-to's commands and tables, as the manual gives them, on a tiny model and the first few tasks."""

import re
import shlex
import tomllib

import pytest
import tomlkit
from typer.testing import CliRunner

import editledger
from editledger.cli import app
from lab import ROOT, Lab, questions, write_lines

SECTIONS = dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", (ROOT / "docs/how-to.md").read_text(), re.M))
JOBS = [title for title, text in SECTIONS.items() if "```sh" in text]


def shorten(root):
    for pattern, rows in (("questions-screen.jsonl", 6), ("invented-facts*.jsonl", 8)):
        for file in (root / "materials").glob(pattern):
            file.write_text("".join(file.read_text().splitlines(keepends=True)[:rows]))


@pytest.mark.parametrize("job", JOBS)
def test_a_how_to_ends_in_a_verdict(job, base, tmp_path, monkeypatch):
    model = base("llama", layers=26 if "Ablate" in job or "programme" in job else 4)
    root = editledger.init(tmp_path / "my-ledger")
    monkeypatch.chdir(root)
    if "my-lora" in SECTIONS[job]:
        other = Lab(tmp_path / "other", model)
        other.freeze(other.edit("x", "contrast"))
        other.export("x", root / "materials/my-lora")
        other.export("x", root / "materials/my-model", merged=True)
    name = None
    for language, block in re.findall(r"```(sh|toml)\n(.*?)```", SECTIONS[job], re.S):
        if language == "toml" and not name:
            write_lines(root / "materials/screen.jsonl", questions("s", 4))
            write_lines(root / "materials/pool.jsonl", questions("c", 40))
            (root / "policy.toml").write_text(block)
        elif language == "toml":
            entry = root / f"ledger/{name}/entry.toml"
            entry.write_text(tomlkit.dumps(tomllib.loads(entry.read_text()) | tomllib.loads(block)))
        for words in map(shlex.split, block.splitlines() if language == "sh" else ()):
            if "--template" in words:
                name, words = words[2], [*words, "--model", str(model)]
            assert CliRunner().invoke(app, words[1:], catch_exceptions=False).exit_code == 0
            if "--template" in words:
                shorten(root)
    frozen = [status for status in editledger.list_entries() if status.state != "draft"]
    assert frozen and all(status.verdict not in (None, "invalid") for status in frozen) and editledger.verify().ok
