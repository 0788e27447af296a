"""Time every command, from the shell and from Python, as the ledger and the tasks grow. It runs offline.

The base is a tiny random model, so the figures are what editledger adds to a model's own work. The ledger's earlier
entries are copies of one fitted, pre-tested and screened record, hashed afresh so that they verify.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from time import perf_counter

import editledger as api
from editledger.record.files import json_bytes, sha256
from editledger.record.log import Record
from editledger.record.workspace import Workspace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny
from lab import CONFIRM, SCREEN, Lab, questions, write_lines

FIRST = "entry-0000"
ARMS = ("reference", "reference2", "control1", "control2", "edit", *(f"placebo{number}" for number in range(1, 20)))
LAST = ARMS[-1]
Step = tuple[str, Callable[[], object]]
"""A command line, and the same as a call."""


def prepare(root: Path, model: Path, entries: int, tasks: int) -> None:
    """A ledger, drafts `x` and `w`, and an entry `y` that lacks only one arm's outcomes to be confirmed."""
    lab = Lab(root, model)
    lab.write("earlier.jsonl", questions("e", 120))
    lab.write("screen.jsonl", questions("s", tasks))
    lab.write("pool.jsonl", questions("c", tasks))
    screen, forecast = SCREEN | {"shard_size": 60}, [{"measure": "screen.gain", "low": 1, "high": 13}]
    earlier = screen | {"tasks": "materials/earlier.jsonl"}
    lab.freeze(lab.edit(FIRST, stage=[earlier], edit={"size": 0.1}, pretest={}, prediction=forecast))
    lab.run(FIRST)
    for number in range(1, entries):
        copy_entry(Record(Workspace(lab.root), FIRST), f"entry-{number:04d}")

    lab.edit("x", "keyed-write", stage=[screen], pretest={}, prediction=forecast)
    lab.write("development.jsonl", questions("d", 120))
    search = {"tasks": "materials/development.jsonl", "vary": {"size": {"low": 0.01, "high": 0.05}}}
    lab.edit("w", "keyed-write", stage=[screen], search=search)
    confirm = CONFIRM | {"limit": tasks, "server": {"kind": "vllm"}}
    lab.freeze(lab.edit("y", "contrast", edit={"controls": 2}, stage=[earlier, confirm]))
    lab.outcomes("y", "screen", lambda arm, _: arm == "edit")
    for arm in ARMS:
        file = write_lines(root / f"{arm}.jsonl", [{"id": f"c{i}", "solved": arm == "edit"} for i in range(tasks)])
        if arm != LAST:
            lab.import_outcomes("y", file, stage="confirm", batch="b", arm=arm)


def copy_entry(record: Record, name: str) -> None:
    root = record.workspace.root
    folder = shutil.copytree(root / record.folder, root / "ledger" / name, ignore=shutil.ignore_patterns("record"))
    (folder / "record").mkdir()
    renamed = {record.name: name}
    for number, event in enumerate(record.events, 1):
        text = (root / event.path).read_text()
        for old, new in renamed.items():
            text = text.replace(old, new)
        raw = json_bytes(json.loads(text))
        renamed[event.hash] = sha256(raw)
        (folder / "record" / f"{number:04d}-{event.kind}-{sha256(raw)[:16]}.json").write_bytes(raw)


def steps() -> dict[str, Step]:
    """In an order in which each has work to do, and none does an earlier one's."""
    imported = partial(api.import_outcomes, "y", f"{LAST}.jsonl", stage="confirm", batch="b", arm=LAST)
    compared = partial(api.compare, references=["reference.jsonl"], edit="edit.jsonl")
    return {
        "init": ("init other", partial(api.init, "other")),
        "new": (f"new z --from {FIRST}", partial(api.new, "z", source=FIRST)),
        "tasks": ("tasks materials/screen.jsonl", partial(api.tasks, "materials/screen.jsonl")),
        "policy": ("policy", api.policy),
        "fit": ("fit x", partial(api.fit, "x")),
        "build": ("build x", partial(api.build, "x")),
        "pretest": ("pretest x", partial(api.pretest, "x")),
        "sweep": ("sweep x --size 1%,2%", partial(api.sweep, "x", sizes=["1%", "2%"])),
        "search, 8 trials": ("search w --trials 8", partial(api.search, "w", trials=8)),
        "freeze": ("freeze x", partial(api.freeze, "x")),
        "power": ("power x", partial(api.power, "x")),
        "run --dry-run": ("run x --dry-run", partial(api.dry_run, "x")),
        "run": ("run x", partial(api.run, "x")),
        "server": ("server y", partial(api.server_command, "y")),
        "import": (f"import y {LAST}.jsonl --stage confirm --batch b --arm {LAST}", imported),
        "compare": ("compare --reference reference.jsonl --edit edit.jsonl", compared),
        "promote": ("promote y", partial(api.promote, "y")),
        "export": ("export y --out exported", partial(api.export, "y", "exported")),
        "export --merged": ("export y --out merged --merged", partial(api.export, "y", "merged", merged=True)),
        "note": ("note x Remark", partial(api.note, "x", "Remark")),
        "withdraw": ("withdraw z Reason", partial(api.withdraw, "z", "Reason")),
        "run --queue, with nothing due": ("run --queue", api.run_queue),
        "list": ("list", api.list_entries),
        "status, after a change": ("status", api.status),
        "status": ("status", api.status),
        "show": ("show x", partial(api.show, "x")),
        "site, one entry": ("site x --out x.html", partial(api.site, "x", out="x.html")),
        "verify": ("verify", api.verify),
        "site, the first time": ("site", api.site),
        "site, unchanged": ("site", api.site),
    }


def seconds(work: Callable[[], object]) -> float:
    began = perf_counter()
    work()
    return perf_counter() - began


def python(*words: str) -> float:
    return seconds(partial(subprocess.run, [sys.executable, *words], stdout=subprocess.DEVNULL, check=True))


def timings(root: Path) -> Iterator[tuple[str, str]]:
    """Each way has a copy of the workspace. In Python, the libraries are imported already."""
    twin = shutil.copytree(root, root.with_name(f"{root.name}-twin"))
    for name, (line, call) in steps().items():
        print(f"{root.name}: {name}", file=sys.stderr)
        with chdir(root):
            shell = python("-m", "editledger", *line.split())
        with chdir(twin):
            yield name, f"{shell:.2f} / {seconds(call):.2f}"


def quick_ones(root: Path) -> str:
    lines = {"import torch": ("-c", "import torch")}
    lines |= {
        line: ("-m", "editledger", "-C", str(root), *line.split())
        for line in ("--help", "list", "status", "show x", "site")
    }
    return ", ".join(f"`{name}` {min(python(*words) for _ in range(5)):.2f} s" for name, words in lines.items())


def size(written: str) -> tuple[int, int]:
    entries, tasks = map(int, written.split("x"))
    if entries < 1 or tasks < 100:
        raise argparse.ArgumentTypeError("give at least 1 entry and 100 tasks")
    return entries, tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    usual = [(100, 120), (1000, 120), (100, 1200), (100, 12000)]
    parser.add_argument("sizes", nargs="*", type=size, default=usual, metavar="ENTRIESxTASKS", help="as 100x120")
    sizes = list(dict.fromkeys(parser.parse_args().sizes))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EDITLEDGER_CACHE"] = f"{folder}/cache"
        model, columns = tiny.save(Path(folder, "model"), "llama"), []
        for entries, tasks in sizes:
            prepare(root := Path(folder, f"{entries}x{tasks}"), model, entries, tasks)
            columns.append(dict(timings(root)))
        rows = [["Seconds, shell / Python", *(f"{entries:,} entries, {tasks:,} tasks" for entries, tasks in sizes)]]
        rows += [["---", *["--:"] * len(sizes)], *([name, *(own[name] for own in columns)] for name in steps())]
        print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")
        entries, tasks = max(sizes)
        print(f"\nBest of five at {entries:,} entries: {quick_ones(Path(folder, f'{entries}x{tasks}'))}")


if __name__ == "__main__":
    main()
