"""Kill commands at seeded random lines, or fill the disk there, and check that nothing is lost.

python tools/crash_check.py [--points 200]
"""

import argparse
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"  # a forked child cannot use its parent's threads
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import editledger
import tiny
from editledger import BadInput
from lab import SCREEN, Lab, questions, write_lines

Step = Callable[[Path], object]
WATCHED = (f"editledger{os.sep}record", f"editledger{os.sep}experiments")


def import_arms(root: Path) -> None:
    for arm in ("reference", "reference2", "edit"):
        editledger.import_outcomes(
            "outside", root.parent / f"{arm}.jsonl", stage="screen", batch="b", arm=arm, workspace=root
        )


def run(name: str) -> Step:
    def step(root: Path) -> None:
        if not editledger.show(name, workspace=root).verdict:  # the kill may have come after the result
            editledger.run(name, workspace=root)

    return step


STEPS: dict[str, Step] = {
    "fit": lambda root: editledger.fit("edit", workspace=root),
    "build": lambda root: editledger.build("edit", workspace=root),
    "freeze": lambda root: editledger.freeze(["edit", "assay"], workspace=root),
    "run": run("edit"),
    "run an assay": run("assay"),
    "import": import_arms,
}


def traced(step: Step, root: Path, at: int, fault: Callable[[], object]) -> int:
    """Run a step, with the fault at that line of the code that records. Returns the number of such lines."""
    lines = 0

    def trace(frame: Any, event: str, _: object) -> Any:
        nonlocal lines
        if event == "line" and (lines := lines + 1) == at:
            fault()
        return trace if any(part in frame.f_code.co_filename for part in WATCHED) else None

    sys.settrace(trace)
    try:
        step(root)
    finally:
        sys.settrace(None)
    return lines


def recorded(root: Path) -> dict[str, bytes]:
    return {str(path.relative_to(root)): path.read_bytes() for path in root.glob("ledger/*/record/[0-9]*")}


def findings(root: Path) -> object:
    views = [editledger.show(name, workspace=root) for name in ("edit", "assay", "outside")]
    adapters = [(path.parent.name, path.read_bytes()) for path in sorted(root.glob("[ec]*/edit/**/*.safetensors"))]
    return adapters, [(v.state, v.measures, v.fit and v.fit["directions"], [r.files for r in v.runs]) for v in views]


def check(folder: Path, points: int) -> Counter[str]:
    lab = Lab(folder / "undisturbed", tiny.save(folder / "base", "llama"))
    lab.edit("edit", edit={"controls": 3}, pretest={}), lab.assay("assay")
    lab.freeze(lab.edit("outside", edit={"controls": 0}, stage=[SCREEN]))
    for arm in ("reference", "reference2", "edit"):
        write_lines(
            folder / f"{arm}.jsonl", [{"id": task["id"], "solved": arm == "edit"} for task in questions("s", 12)]
        )
    lengths, after = {}, {}
    for name, step in STEPS.items():
        shutil.copytree(lab.root, folder / name)
        step(shutil.copytree(lab.root, folder / f"{name} warm-up"))  # so that imports count for no lines
        lengths[name] = traced(step, lab.root, 0, lambda: None)
        after[name] = findings(lab.root)

    chance, seen, root = random.Random(0), Counter[str](), folder / "disturbed"
    for point in range(points):
        name = list(STEPS)[point % len(STEPS)]
        room, at = chance.randrange(2000), chance.randint(1, lengths[name])
        faults = {
            "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "disk full": lambda room=room: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        }
        for kind, fault in faults.items():
            shutil.rmtree(root, ignore_errors=True)
            before = recorded(shutil.copytree(folder / name, root))
            if not (child := os.fork()):
                status = 2
                with suppress(BaseException):
                    try:
                        traced(STEPS[name], root, at, fault)
                        status = 0
                    except (OSError, BadInput):
                        status = 1
                os._exit(status)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            where, left = f"{name}, {kind} at line {at}", recorded(root)
            if status == 2 or not editledger.verify(workspace=root).ok or not before.items() <= left.items():
                raise SystemExit(f"{where}: an unexpected error, or the ledger is damaged")
            STEPS[name](root)
            if findings(root) != after[name] or not left.items() <= recorded(root).items():
                raise SystemExit(f"{where}: repeating the command gave other results")
            if not editledger.verify(workspace=root).ok:
                raise SystemExit(f"{where}: the ledger does not verify after the repeat")
            seen[kind if status else "finished first"] += 1
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=200)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["EDITLEDGER_CACHE"] = f"{scratch}/cache"
        print("Nothing was lost:", dict(check(Path(scratch), parser.parse_args().points)))
