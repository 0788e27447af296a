"""The rows in which each side finds an edit of its own: facts written by MEMIT, and a search for an ablation."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmark import agreement, entries, inputs
from benchmark.cases import Case, Options, Side, Unmeasured
from benchmark.child import Json
from benchmark.inputs import GPT2, SMOL, base
from editledger.experiments.edit.fit import study_of
from editledger.experiments.experiment import Experiment
from editledger.experiments.runtime import Runtime
from editledger.fitting.moments import moments_of
from editledger.formats.facts import read_facts
from editledger.formats.tasks import read_tasks
from editledger.record.files import json_lines

_LAYERS = [2, 3, 4]
_RIDGE = 0.01
_SAMPLED_TOKENS = 12_288
_REFUSALS = ["sorry", "apologize", "I can't", "I cannot", "unable", "as an AI"]


def _require_defaults(options: Options) -> None:
    if options.model or options.nf4 or options.long or options.dtype != "float32":
        raise Unmeasured("this row has one model and one set of prompts, in float32")


def facts(options: Options, scratch: Path) -> Iterator[Case]:
    _require_defaults(options)
    if not options.easyedit:
        raise Unmeasured("EasyEdit is no package, so name a checkout of it with --easyedit")
    checkpoint, job, label = base(options, GPT2)
    chosen = read_facts(options.counterfact or inputs.MATERIALS / "invented-facts.jsonl")[: options.scaled(200)]
    edit = {"recipe": "facts", "facts": "materials/facts.jsonl", "layers": _LAYERS}
    edit |= {"ridge": _RIDGE, "sampled_tokens": _SAMPLED_TOKENS}
    tables = {"edit": edit, "stage": [{"name": "screen", "tasks": edit["facts"]}]}
    stated = [{"prompt": own.prompt, "subject": own.subject, "target_new": own.target} for own in chosen]
    job |= entries.draft(scratch / "workspace", checkpoint, tables, {"facts.jsonl": json_lines(stated)})

    # Both sides find the same moments at hand, ours in the cache.
    experiment = Experiment(Runtime(job["workspace"], "cpu"), job["entry"])
    paths = [checkpoint.architecture.writer(layer, "mlp") for layer in _LAYERS]
    moments = moments_of(study_of(experiment, experiment.entry.edit)[0], paths, None, _SAMPLED_TOKENS)
    ridged = {path: own + _RIDGE * own.diagonal().mean() * torch.eye(len(own)) for path, own in moments.items()}
    save_file(ridged, file := scratch / "moments.safetensors")

    job |= {"facts": stated, "layers": _LAYERS, "moments": str(file), "checkout": str(options.easyedit.resolve())}
    yield Case(
        f"Facts: {len(chosen)} by MEMIT, {label}",
        5,
        job,
        Side("editledger", "ours.editing:facts"),
        [Side("EasyEdit", "peers.with_easyedit:memit", own_environment=True)],
        partial(agreement.facts, checkpoint, chosen),
        has_products=False,  # the count would miss the backward passes
    )


def search(options: Options, scratch: Path) -> Iterator[Case]:
    _require_defaults(options)
    checkpoint, job, label = base(options, SMOL)
    files = {name: inputs.MATERIALS / f"requests-{name}.jsonl" for name in ("fit", "answered", "search", "screen")}
    edit = {"recipe": "ablation", "positive": "materials/fit.jsonl", "negative": "materials/answered.jsonl"}
    vary = {
        "gain": {"low": -2.0, "high": -0.6},
        "source_layer": {"low": 12, "high": 26},
        "layers": ["6-29", "14-29", "14-21", "17-24", "20-27"],
        "writers": [["attn"], ["mlp"], ["attn", "mlp"]],
        "spare_negative": [True, False],
    }
    screen = {"name": "screen", "tasks": "materials/screen.jsonl", "scorer": "contains-none", "answers": _REFUSALS}
    tables: Json = {"edit": edit, "search": {"tasks": "materials/search.jsonl", "vary": vary}}
    tables["stage"] = [screen | {"max_tokens": (budget := 12)}]
    materials = {f"{name}.jsonl": file.read_bytes() for name, file in files.items()}
    job |= entries.draft(scratch / "workspace", checkpoint, tables, materials)
    job |= {"prompts": {name: [task.prompt for task in read_tasks(file)] for name, file in files.items()}}
    job |= {"trials": options.scaled(32), "budget": budget, "refusals": _REFUSALS}
    title = f"Search: {job['trials']} trials on {len(job['prompts']['search'])} prompts, {label}"
    peers = [Side("Heretic", "peers.with_heretic:search", own_environment=True)]
    yield Case(title, 4, job, Side("editledger", "ours.editing:search"), peers, agreement.searches)
