"""A workspace with a tiny model, a toy agent and a policy, and the command line as an agent would use it."""

import io
import json
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import tomlkit

from editledger import cli

HERE = Path(__file__).parent
HARNESS = {"command": [sys.executable, "-S", "agent.py", "{tasks}", "{out}"], "transcripts": "transcripts.jsonl"}
SCREEN = {"tasks": "materials/screen.jsonl", "shard_size": 120, "controls": 0, "harness": HARNESS}
CONFIRM = {"tasks": "materials/pool.jsonl", "limit": 400, "controls": 0, "harness": HARNESS}
POLICY = {
    "set": {"screen_v1": {"stage": "screen"} | SCREEN, "pool_v1": {"stage": "confirm"} | CONFIRM},
    "champion": {"screen": "screen_v1", "confirm": "pool_v1"},
    "queue": {"batch": 8, "promote": True},
}
STAGES = [{"name": "screen", "set": "screen_v1"}, {"name": "confirm", "set": "pool_v1"}]


def command(root: Path, *words: object, **environment: str):
    """What `editledger WORDS --json` prints. It runs in this process, which spares a start of torch each time."""
    printed = io.StringIO()
    line = ["editledger", "-C", str(root), *map(str, words), "--json"]
    quiet = redirect_stderr(io.StringIO())
    with (
        patch("sys.argv", line),
        patch.dict("os.environ", environment),
        redirect_stdout(printed),
        quiet,
        suppress(SystemExit),
    ):
        cli.main()
    return json.loads(printed.getvalue())


def git(root: Path, *words: object) -> None:
    who = ["-c", f"user.name={root.name}", "-c", f"user.email={root.name}@example.org"]
    subprocess.run(["git", *who, "-C", root, *map(str, words)], check=True, capture_output=True)


def commit(root: Path) -> None:
    git(root, "add", "-A")
    git(root, "commit", "--allow-empty", "-m", "Work")


def tiny_model(folder: Path) -> Path:
    sys.path.insert(0, str(HERE.parents[1] / "tests"))
    import tiny

    return tiny.save(folder, "llama")


def furnish(root: Path, pool: int = 4000, policy: dict | None = POLICY) -> None:
    shutil.copy(HERE / "agent.py", root)
    for name, count in (("screen", 120), ("pool", pool)):
        lines = [json.dumps({"id": f"{name}-{number}"}) + "\n" for number in range(count)]
        (root / f"materials/{name}.jsonl").write_text("".join(lines))
    if policy:
        (root / "policy.toml").write_text(tomlkit.dumps(policy))


def draft(root: Path, name: str, model: Path | str, options: dict, edit: dict | None = None, **tables: object) -> str:
    folder = root / "ledger" / name
    folder.mkdir(exist_ok=True)
    table = {"recipe": "custom", "layers": "2", "writers": ["mlp"], "size": "1%", "controls": 1, "options": options}
    about = {"title": f"A write with {options}", "author": root.name, "hypothesis": "The agent solves more."}
    entry = about | {"base": {"model": str(model)}, "edit": table | (edit or {}), "stage": STAGES} | tables
    (folder / "entry.toml").write_text(tomlkit.dumps(entry))
    shutil.copy(HERE / "recipe.py", folder)
    return name
