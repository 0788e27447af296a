"""Kill a queue at seeded points, and run two at once. Nothing may be lost, and no shard run twice.

cd tools && python -m programme.kills [--kills 50]

A point is a number of files written, since only a write changes what a later process finds. The kill is a SIGKILL,
just before or just after that file takes its name.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
from itertools import count
from pathlib import Path

import editledger
from editledger.record.events import Shard
from editledger.record.log import records
from editledger.record.workspace import Workspace
from programme.world import CONFIRM, POLICY, SCREEN, draft, furnish, tiny_model

SETS = {
    "screen_v1": {"stage": "screen"} | SCREEN | {"shard_size": 30},
    "pool_v1": {"stage": "confirm"} | CONFIRM,
}
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["editledger.engine.start", "editledger.commands.queueing"])


def prepare(folder: Path, useless: int) -> Path:
    root, model = editledger.init(folder / "whole"), tiny_model(folder / "model")
    furnish(root, 1000, POLICY | {"set": SETS, "queue": {"batch": 3, "promote": True}})
    names = [draft(root, f"useless-{seed}", model, {"seed": seed}) for seed in range(useless)]
    editledger.freeze([*names, draft(root, "good", model, {"skill": 0})], workspace=root)
    return root


def queue(root: Path, fatal: int | None = None, before: bool = False) -> None:
    writes, rename = count(1), os.replace

    def replace(source, target) -> None:
        dies = str(target).startswith(str(root)) and next(writes) == fatal
        if not (dies and before):
            rename(source, target)
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)

    os.replace = replace
    steps = editledger.run_queue(workspace=root)
    sys.exit(any(step.action == "failed" for step in steps))


def started(*arguments) -> multiprocessing.Process:
    process = _FORKS.Process(target=queue, args=arguments)
    process.start()
    return process


def evidence(root: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in root.glob("ledger/*/record/[!.]*")}


def results(root: Path) -> dict:
    assert editledger.verify(workspace=root).ok  # it also finds a shard that was recorded twice
    views = [editledger.show(entry.name, workspace=root) for entry in editledger.list_entries(workspace=root)]
    return {view.name: (view.state, view.verdict, view.measures) for view in views}


def killed(template: Path, kills: int, wanted: dict, chance: random.Random) -> int:
    """Returns how many whole programmes it took to use up the kills."""
    copies = 0
    while kills:
        copies += 1
        root = Path(shutil.copytree(template, template.with_name(f"killed-{copies}")))
        while True:
            kept = evidence(root)
            process = started(root, chance.randint(1, 9) if kills else None, chance.random() < 0.5)
            process.join()
            assert kept.items() <= evidence(root).items() and editledger.verify(workspace=root).ok
            if process.exitcode != -signal.SIGKILL:
                break
            kills -= 1
        assert process.exitcode == 0 and results(root) == wanted
    return copies


def two_at_once(template: Path, wanted: dict) -> int:
    """Returns the number of shards."""
    root = Path(shutil.copytree(template, template.with_name("two")))
    processes = [started(root), started(root)]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    found = results(root)
    # One queue may promote while the other still has entries to screen, which are then stale.
    assert found["good"] == wanted["good"]
    assert all(own == wanted[name] or own[0] in ("frozen", "screened") for name, own in found.items())
    return sum(len(record.all(Shard)) for record in records(Workspace(root)).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--useless", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        whole = prepare(Path(folder).resolve(), options.useless)
        template = Path(shutil.copytree(whole, whole.with_name("template")))
        editledger.run_queue(workspace=whole)
        wanted = results(whole)
        assert wanted["good"][0] == "champion"
        copies = killed(template, options.kills, wanted, random.Random(0))
        print(f"{options.kills} kills over {copies} programmes: every event was kept, and every measure is the same.")
        print(f"Two queues at once recorded {two_at_once(template, wanted)} shards, none of them twice.")


if __name__ == "__main__":
    main()
