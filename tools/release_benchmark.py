"""Time whole `run` commands from the shell, beside those of an earlier checkout, on the keyed-write template.

    git worktree add ../released 297e4d2
    python tools/release_benchmark.py ../released

The useless edit is the template's at a hundredth of its size. Its screen is imported, so that it advances.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

ROOT = Path(__file__).parents[1].resolve()
SCREEN_ARMS = ("reference", "reference2", "control1", "control2", "control3", "edit")


class Version:
    """One checkout's command line, with a workspace and a cache of its own."""

    def __init__(self, checkout: Path, folder: Path) -> None:
        self.root = folder / "workspace"
        self.root.mkdir(parents=True)
        self._environment = os.environ | {"PYTHONPATH": str(checkout / "code"), "EDITLEDGER_CACHE": str(folder)}
        self.call("init", ".")

    def call(self, *words: str) -> dict:
        line = [sys.executable, "-m", "editledger", *words, "--json"]
        done = subprocess.run(line, cwd=self.root, env=self._environment, stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout)

    def frozen(self, name: str, size: str) -> None:
        self.call("new", name, "--template", "keyed-write")
        entry = self.root / f"ledger/{name}/entry.toml"
        text = entry.read_text().replace('size = "1%"', f'size = "{size}"')
        entry.write_text(text.replace('[pretest]\ntext = "materials/ordinary-text.txt"\n', ""))
        self.call("freeze", name)

    def advanced(self, name: str) -> None:
        tasks = (self.root / "materials/questions-screen.jsonl").read_text().splitlines()
        for arm in SCREEN_ARMS:
            rows = [{"id": json.loads(task)["id"], "solved": arm == "edit"} for task in tasks]
            (self.root / "outcomes.json").write_text(json.dumps(rows))
            self.call("import", name, "outcomes.json", "--stage", "screen", "--batch", "b", "--arm", arm)

    def timed_run(self, name: str) -> tuple[float, int, str]:
        """Seconds, the tasks that any arm met, and the verdict."""
        began = perf_counter()
        [view] = self.call("run", name)
        seconds, run = perf_counter() - began, view["runs"][-1]
        raced = [lane["tasks"] for lane in run["details"].get("race", [])]
        return seconds, max([run["measures"]["tasks"]["value"], *raced]), view["verdict"]


def measure(checkout: Path, folder: Path) -> dict[str, tuple[float, int, str]]:
    good, useless = Version(checkout, folder / "good"), Version(checkout, folder / "useless")
    good.frozen("x", "1%")
    useless.frozen("x", "0.01%")
    useless.advanced("x")
    return {
        "The screen": good.timed_run("x"),
        "A useless edit's confirmation": useless.timed_run("x"),
        "The template's confirmation": good.timed_run("x"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("earlier", type=Path, help="a checkout of the version to compare with")
    checkouts = {"earlier": parser.parse_args().earlier.resolve(), "ours": ROOT}
    with tempfile.TemporaryDirectory() as scratch:
        earlier, ours = (measure(checkout, Path(scratch, name)) for name, checkout in checkouts.items())
    print("| Command | Earlier | Now | Times as fast, for each task |\n|---|---|---|--:|")
    for name in ours:
        told = ["{:.1f} s, {} tasks, `{}`".format(*own[name]) for own in (earlier, ours)]
        before, now = (seconds / tasks for seconds, tasks, _ in (earlier[name], ours[name]))
        print(f"| {name} | {told[0]} | {told[1]} | {before / now:.2f} |")


if __name__ == "__main__":
    main()
