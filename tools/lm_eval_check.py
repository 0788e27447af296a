"""Run real lm-eval as a stage's harness, and compare each outcome with the same stage run locally.

python tools/lm_eval_check.py PYTHON    # one that has lm-eval and peft; or set EDITLEDGER_PEERS
"""

import argparse
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import tomlkit

import editledger

MATERIALS = Path(__file__).parents[1] / "materials"
TASK = """
task: clauses
dataset_path: json
dataset_kwargs: {data_files: {test: materials/documents.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: prompt
target_delimiter: ""
doc_to_choice: choices
doc_to_target: correct
metric_list: [{metric: acc}]
"""


def harness(python: str) -> dict:
    return {
        "command": [
            *(python, "-m", "lm_eval", "--model", "hf", "--device", "cpu"),
            *("--model_args", "pretrained={base},peft={adapter},dtype=float32,add_bos_token=True"),
            *("--include_path", "materials/lm-eval", "--tasks", "clauses", "--samples", '{"clauses": [{ids}]}'),
            *("--log_samples", "--output_path", "{out}"),
        ],
        "files": ["materials/lm-eval/clauses.yaml", "materials/documents.jsonl"],
        "outcomes": "**/samples_*.jsonl",
    }


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def solved(root: Path, name: str, stage: dict, model: str) -> dict[tuple[str, str], float]:
    entry = {
        "title": name,
        "author": "lm_eval_check",
        "hypothesis": "Both routes see the same outcomes.",
        "base": {"model": model},
        "edit": {"recipe": "contrast", "pairs": "materials/pairs.csv", "layers": "0-5", "rank": 4, "size": "10%"},
        "stage": [{"name": "screen", "tasks": "materials/tasks.jsonl", "references": 1, "controls": 0} | stage],
    }
    write(root / "ledger" / name / "entry.toml", tomlkit.dumps(entry))
    editledger.freeze(name, workspace=root)
    [view] = editledger.run(name, workspace=root)
    print(f"{name}: {view.verdict}, gain {view.measures['screen.gain'].value:+g}")
    files = (root / "ledger" / name / "observations").glob("screen-0*.jsonl")
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return {(row["task"], row["arm"]): row["solved"] for row in rows}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", default=os.environ.get("EDITLEDGER_PEERS"))
    parser.add_argument("--model", default="distilbert/distilgpt2")
    options = parser.parse_args()
    if not options.python:
        parser.error("name a Python that has lm-eval and peft")

    lines = (MATERIALS / "clauses-screen.jsonl").read_text().splitlines()
    documents = [json.loads(line) | {"id": str(i)} for i, line in enumerate(lines)]  # lm-eval's ids are positions
    with TemporaryDirectory() as folder:
        root = Path(editledger.init(folder))
        write(root / "materials/lm-eval/clauses.yaml", TASK)
        write(root / "materials/pairs.csv", (MATERIALS / "brevity-pairs.csv").read_text())
        # Some of the documents, out of order, so that a mix-up of ids would show.
        for name, rows in ("documents", documents), ("tasks", documents[::-3]):
            write(root / f"materials/{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        local = solved(root, "local", {}, options.model)
        theirs = solved(root, "lm-eval", {"harness": harness(options.python)}, options.model)
        verified = editledger.verify(workspace=root).ok

    agreeing = sum(theirs[key] == value for key, value in local.items())
    flips = sum(value != local[task, "reference"] for (task, _), value in local.items())
    print(f"{agreeing} of {len(local)} outcomes agree. The edit changes {flips} tasks. Verified: {verified}.")
    return 0 if verified and flips and theirs == local else 1


if __name__ == "__main__":
    sys.exit(main())
