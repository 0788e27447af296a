"""A small workspace on a tiny base, and entries written into it."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import tomlkit

import editledger

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
WORDS = ["rain", "bread", "river", "letter", "morning", "garden", "train", "window", "market", "stone", "water"]
PROTOCOL = {
    "target": "close",
    "foil": "cont",
    "watch": "<eos>",
    "bands": [8],
    "kind": {
        "close": {"next": ["<eos>"]},
        "cont": {"same_token_as": "close", "not_next": ["<eos>"]},
        "turn": {"start": True},
        "comma": {"at": [","]},
    },
    "group": {"marks": [".", ","]},
    "margin": {"stop": [".", ","]},
    "count": {"vowels": {"pattern": "[aeiou]"}},
}
FITTED = {"transcripts": "materials/transcripts.jsonl", "protocol": "materials/protocol.toml", "layers": "1-3"}
RECIPES = {
    "writer-subspace": {"recipe": "writer-subspace", **FITTED, "rank": 2, "guard": {"turn": 2, "comma": "mean"}},
    "keyed-write": {"recipe": "keyed-write", **FITTED},
    "contrast": {"recipe": "contrast", "pairs": "materials/pairs.jsonl", "layers": "1-3", "rank": 2},
    "custom": {"recipe": "custom", **FITTED, "options": {"kind": "comma", "against": "turn"}},
}
SCREEN = {"name": "screen", "tasks": "materials/screen.jsonl", "max_tokens": 6, "shard_size": 4}
CONFIRM = {"name": "confirm", "tasks": "materials/pool.jsonl", "max_tokens": 6}


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def questions(prefix, count):
    chance = random.Random(prefix)
    return [
        {"id": f"{prefix}{i}", "prompt": f"{' '.join(chance.sample(WORDS, 3))} {prefix}{i}?", "answers": ["the", "a"]}
        for i in range(count)
    ]


class Lab:
    """Calls such as lab.freeze("x") are the API's, in this workspace."""

    def __init__(self, root, model):
        self.root, self.model = editledger.init(root), str(model)
        chance = random.Random(0)

        def phrase():
            return " ".join(chance.sample(WORDS, 2))

        transcripts = [
            {
                "task": f"fit{i // 2}",
                "prompt": f"{phrase()}?",
                "reply": f" {phrase()}, {phrase()}. {phrase()}.<eos>",
                "stratum": ("early", "late")[i % 2],
            }
            for i in range(48)
        ]
        pairs = [
            {"id": f"p{i}", "positive": f"{(p := phrase())} {i}, the", "negative": f"{p} {i} the"} for i in range(12)
        ]
        self.write("transcripts.jsonl", transcripts)
        self.write("pairs.jsonl", pairs)
        self.write("screen.jsonl", questions("s", 12))
        self.write("pool.jsonl", questions("c", 200))
        (self.root / "materials/protocol.toml").write_text(tomlkit.dumps(PROTOCOL))
        (self.root / "materials/families.csv").write_bytes((ROOT / "materials/npz-families.csv").read_bytes())

    def __getattr__(self, command):
        return lambda *args, **options: getattr(editledger, command)(*args, workspace=self.root, **options)

    def write(self, name, rows):
        return write_lines(self.root / "materials" / name, rows)

    def entry(self, name, base=None, **tables):
        about = {"title": f"Entry {name}", "author": "tests", "hypothesis": "It *helps*."}
        folder = self.root / "ledger" / name
        folder.mkdir(exist_ok=True)
        (folder / "entry.toml").write_text(
            tomlkit.dumps(about | {"base": {"model": self.model} | (base or {})} | tables)
        )
        return name

    def edit(self, name, recipe="writer-subspace", *, edit=None, stage=(SCREEN,), **tables):
        """A draft edit. A value of None in `edit` removes that key."""
        table = RECIPES.get(recipe, {"recipe": recipe}) | {"size": 0.02} | (edit or {})
        self.entry(name, edit={k: v for k, v in table.items() if v is not None}, stage=list(stage), **tables)
        if recipe == "custom":
            source = ROOT / "code/editledger/templates/custom/recipe.py"
            (self.root / "ledger" / name / "recipe.py").write_bytes(source.read_bytes())
        return name

    def assay(self, name, site="block", **tables):
        return self.entry(name, assay={"kind": "npz", "materials": "materials/families.csv", "site": site}, **tables)

    def outcomes(self, name, stage, solved, batch="b1", text=True, **behaviours):
        """Import a stage until it has a verdict. `solved(arm, index)` says how each planned task went.

        With `text`, the text guardrails are imported as unchanged, and otherwise measured.
        """
        [cost] = self.dry_run(name, stage=stage)
        where = {"stage": stage, "batch": batch}
        for guardrail in {"text", "drift"} & set(cost.guardrails) if text else ():
            rows = [{"id": passage, "loss": 3.0} for passage in cost.guardrails[guardrail]]
            file = write_lines(self.root / "outside/text.jsonl", rows)
            for arm in ("reference", "edit"):
                self.import_outcomes(name, file, guardrail=guardrail, arm=arm, **where)
        arm = "reference"
        while True:
            rows = [
                {"id": task, "solved": solved(arm, i), **{column: f(arm, i) for column, f in behaviours.items()}}
                for i, task in enumerate(cost.tasks)
            ]
            file = write_lines(self.root / "outside" / f"{name}-{stage}-{arm}.jsonl", rows)
            view = self.import_outcomes(name, file, arm=arm, **where)
            if view.state != "running" or "--guardrail" in view.next:
                return view
            arm = view.next.split()[-2]

    def confirmed(self, name, **tables):
        """A frozen edit whose imported outcomes confirm it."""
        self.freeze(self.edit(name, stage=[SCREEN, CONFIRM | {"limit": 100}], **tables))
        self.outcomes(name, "screen", lambda arm, i: arm == "edit")
        return self.outcomes(name, "confirm", lambda arm, i: arm == "edit")

    def command(self, *args, env=None):
        line = [sys.executable, "-m", "editledger", "-C", self.root, *map(str, args)]
        return subprocess.run(line, capture_output=True, text=True, env=os.environ | (env or {}))
