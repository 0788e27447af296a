"""The edit that follows from a finished assay: remove what it found, and see whether the margin falls."""

from collections.abc import Sequence

import tomlkit

from editledger.experiments.kind import Sequel
from editledger.experiments.patching.sites import Site
from editledger.formats.patching_items import read_items
from editledger.formats.toml import load_toml
from editledger.record.files import json_lines
from editledger.record.log import Record

_TEXT = '''\
title = "Remove what {name} found"
author = ""
hypothesis = """
The assay {name} selected {sites}.
If the model needs {what}, removing {them} from the weights should lower the answer's margin over the foil, and
by more than look-alike edits do.
"""

{base}
[edit]
recipe = "{recipe}"
assay = "{name}"

[[stage]]
name = "screen"
tasks = "{tasks}"  # the assay's test items. They are seen, so a confirmation needs new ones
metric = "margin"
better = "lower"

[[prediction]]
measure = "screen.gain"
low = 0.0
'''


def edit_from(record: Record, sites: Sequence[Site]) -> Sequel:
    """Heads and writes are removed whole. A block's output cannot be, so its direction from corrupt to clean is."""
    freeze = record.frozen
    items = read_items(record.file(freeze, freeze.materials[freeze.entry["assay"]["materials"]]))
    tasks = [
        {
            "id": item.id,
            "prompt": item.clean.text,
            "choices": [item.answer, item.foil],
            "correct": 0,
            "group": item.group,
        }
        for item in items
        if item.split == "test"
    ]
    base = load_toml(record.file(freeze, f"{record.folder}/entry.toml"))["base"]
    if freeze.entry["base"]["revision"]:
        base["revision"] = freeze.entry["base"]["revision"]
    removable = all(site.part != "block" for site in sites)
    path = f"materials/{record.name}-test.jsonl"
    text = _TEXT.format(
        name=record.name,
        sites=", ".join(site.name for site in sites),
        what="these parts" if removable else "the direction in which the clean and corrupt prompts differ there",
        them="them" if removable else "it",
        base=tomlkit.dumps({"base": base}),
        recipe="components" if removable else "ablation",
        tasks=path,
    )
    return Sequel(text, {path: json_lines(tasks)})
