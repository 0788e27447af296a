"""Time the site, `list` and `show` as a ledger grows, offline; or photograph a page.

    python tools/site_benchmark.py [--sizes 100,300,1000]
    python tools/site_benchmark.py --screenshot site/entries/close-subspace/index.html docs/images/verdict.png

One entry is fitted, pre-tested and screened on a tiny random model. The rest are copies of its record under other
names, hashed afresh, so that they verify.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from editledger.record.events import Record
from editledger.record.files import json_bytes, sha256
from editledger.record.workspace import Workspace

FIRST = "entry-0000"
COMMAND = [sys.executable, "-m", "editledger"]


def first_entry(folder: Path) -> Record:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import tiny
    from lab import SCREEN, Lab, questions

    lab = Lab(folder / "workspace", tiny.save(folder / "model", "llama"))
    lab.write("screen.jsonl", questions("s", 120))
    predictions = [{"measure": "screen.gain", "low": 1, "high": 13}]
    lab.edit(FIRST, stage=[SCREEN | {"shard_size": 60}], edit={"size": 0.1}, pretest={}, prediction=predictions)
    lab.freeze(FIRST)
    lab.run(FIRST)
    return Record(Workspace(lab.root), FIRST)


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


def timed(line: list[str]) -> tuple[float, str]:
    start = time.perf_counter()
    output = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - start, output


def benchmark(sizes: list[int], folder: Path) -> bool:
    os.environ["EDITLEDGER_CACHE"] = str(folder / "cache")
    record, made, each = first_entry(folder), 1, []
    here, sound = [*COMMAND, "-C", str(record.workspace.root)], True
    print("entries  first site  an entry  drawn  second site  drawn")
    for size in sizes:
        for number in range(made, size):
            copy_entry(record, f"entry-{number:04d}")
        made = size
        line = [*here, "site", "--out", str(folder / f"site-{size}"), "--json"]
        (first, one), (second, two) = ((seconds, json.loads(output)) for seconds, output in map(timed, [line, line]))
        sound &= (one["drawn"], two["drawn"], one["failing"]) == (size, 0, [])
        each.append(first / size)
        print(
            f"{size:7}  {first:8.1f} s  {1000 * each[-1]:5.0f} ms  {one['drawn']:5}  {second:9.1f} s  {two['drawn']:5}"
        )
    print(f"An entry costs {each[-1] / each[0]:.2f} times as much at {sizes[-1]} as at {sizes[0]}; linear is 1.\n")

    lines = {
        "import torch": [sys.executable, "-c", "import torch"],
        "--help": [*COMMAND, "--help"],
        "list": [*here, "list"],
        "show": [*here, "show", FIRST],
    }
    best = {name: min(timed(line)[0] for _ in range(5)) for name, line in lines.items()}
    print(f"From the shell at {made} entries, best of five:")
    for name, seconds in best.items():
        print(f"{name:12}  {seconds:.2f} s  {seconds / best['import torch']:4.0%} of import torch")
    return sound


def screenshot(page: Path, image: Path) -> None:
    """The page down to its list of sections."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1140, "height": 1200}, device_scale_factor=1.5)
        tab.goto(page.resolve().as_uri())
        height = tab.evaluate("document.querySelector('section').offsetTop")
        tab.screenshot(path=image, clip={"x": 0, "y": 0, "width": 1140, "height": height})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", default="100,300,1000", help="numbers of entries")
    parser.add_argument("--screenshot", nargs=2, type=Path, metavar=("PAGE", "PNG"))
    options = parser.parse_args()
    if options.screenshot:
        screenshot(*options.screenshot)
        return
    with tempfile.TemporaryDirectory() as folder:
        if not benchmark(sorted(map(int, options.sizes.split(","))), Path(folder)):
            sys.exit("A page was not drawn, was drawn twice, or failed verification.")


if __name__ == "__main__":
    main()
