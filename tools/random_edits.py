"""How many meaningless edits of GPT-2 does a confirmation let through? About 20 minutes on one core.

python tools/random_edits.py [--edits 40]

Each has the form and size of the shipped comma contrast, along a random mix of real writes. It is put straight to a
confirmation, as if it were an idea that had passed its screen. The workspace is a throwaway.
"""

import argparse
import json
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import tomlkit

import editledger
from editledger.experiments.batches import batches
from editledger.experiments.experiment import opened
from editledger.experiments.runtime import Runtime

MATERIALS = Path(__file__).parents[1] / "materials"
RECIPE = """
import json
import torch
from editledger.recipes import Fit, rescale, unit

def fit(study):
    tasks = [json.loads(line) for line in study.material("clauses").read_text().splitlines()]
    points = [point for text in study.positions([task["prompt"] for task in tasks]) for point in text[1:]]
    mix = torch.randn(len(points), generator=torch.Generator().manual_seed(study.options["seed"]))
    writes = study.outputs(points)
    return Fit({writer.path: rescale(unit((mix - mix.mean()) @ writes[writer.path])) for writer in study.writers})
"""


def draft(root: Path, seed: int) -> str:
    edit = {"recipe": "custom", "layers": "10", "gain": 2.0, "controls": 3, "options": {"seed": seed}}
    entry = {
        **dict.fromkeys(("title", "author", "hypothesis"), "No idea at all"),
        "base": {"model": "openai-community/gpt2"},
        "edit": edit | {"materials": {"clauses": "materials/clauses-fit.jsonl"}},
        "stage": [
            {"name": "screen", "tasks": "materials/waived.jsonl", "references": 1, "controls": 0},
            {"name": "confirm", "tasks": "materials/clauses-confirm.jsonl"},
        ],
    }
    folder = root / f"ledger/random-{seed}"
    folder.mkdir()
    (folder / "entry.toml").write_text(tomlkit.dumps(entry))
    (folder / "recipe.py").write_text(RECIPE)
    return folder.name


def waive_screen(root: Path, name: str) -> None:
    """By importing one made-up task that the edit wins, and a text that it leaves alone."""
    [cost] = editledger.dry_run(name, workspace=root)
    for guardrail, ids in (("text", cost.guardrails["text"]), (None, ["waived"])):
        for arm in ("reference", "edit"):
            rows = [{"id": task, "solved": arm == "edit", "loss": 3} for task in ids]
            file = root / "waived.json"
            file.write_text(json.dumps(rows))
            editledger.import_outcomes(
                name, file, stage="screen", batch="b", arm=arm, guardrail=guardrail, workspace=root
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--edits", type=int, default=40)
    count = parser.parse_args().edits
    with tempfile.TemporaryDirectory() as folder:
        root = editledger.init(folder)
        for name in ("clauses-fit.jsonl", "clauses-confirm.jsonl"):
            shutil.copy(MATERIALS / name, root / "materials")
        (root / "materials/waived.jsonl").write_text('{"id": "waived"}')
        names = [draft(root, seed) for seed in range(count)]
        editledger.freeze(names, workspace=root)  # all before any run, so that each finds the whole pool fresh
        runtime, verdicts = Runtime(root), Counter[str]()
        for name in names:
            waive_screen(root, name)
            [batch] = batches(opened(runtime, name), None, False)  # alone, so that it has the whole 5%
            batch.kind.run(batch.resume_or_begin())
            view = editledger.show(name, workspace=root)
            verdicts[view.verdict] += 1
            found = {key: view.measures.get(f"confirm.{key}") for key in ("gain", "tasks", "direction_p", "placebo_p")}
            print(name, view.verdict, *(f"{key} {own.value:.3g}" for key, own in found.items() if own), flush=True)
    print(dict(verdicts))


if __name__ == "__main__":
    main()
