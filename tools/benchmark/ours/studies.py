"""The assays, the pre-test and the fit, from loaded inputs to results in memory."""

from dataclasses import astuple
from pathlib import Path

import numpy as np

from benchmark.child import Clock, Json
from editledger.adapters.factors import zeros_like
from editledger.adapters.lora import read_lora
from editledger.engine.core import Engine
from editledger.engine.score import log_probs
from editledger.engine.start import start_engine
from editledger.engine.updates import Updates
from editledger.experiments.assay import SPLITS
from editledger.experiments.edit.fit import run_recipe
from editledger.experiments.edit.pretest.observe import observe
from editledger.experiments.npz.judgement import ASSAY, curve, judge_assay, select
from editledger.experiments.npz.patches import Npz
from editledger.experiments.npz.schema import Assay
from editledger.experiments.patching.alignment import align, sites_of
from editledger.experiments.patching.patches import Patcher
from editledger.experiments.patching.schema import Patching
from editledger.fitting.study import Study
from editledger.formats.families import Family
from editledger.formats.patching_items import read_items
from editledger.models.checkpoint import Checkpoint
from editledger.models.memory import reusing_buffers
from editledger.models.tokens import Call
from editledger.recipes.writer_subspace import WriterSubspace
from editledger.schema.protocol import Protocol


def _load(job: Json) -> tuple[Checkpoint, Engine]:
    checkpoint = Checkpoint(Path(job["model"]))
    return checkpoint, start_engine(checkpoint, job["dtype"], job["device"])


def _transcripts(job: Json) -> tuple[Protocol, list[Call]]:
    return Protocol.model_validate(job["protocol"]), [Call(**call) for call in job["calls"]]


def assay(job: Json, clock: Clock) -> Json:
    _, engine = _load(job)
    clock.loaded()
    settings = Assay(kind="npz", materials="-", seed=job["seed"])
    dev, test = ([Family(**family) for family in job["families"] if family["split"] == split] for split in SPLITS)
    npz = Npz(engine, settings)
    npz.evaluate(dev[:1], len(engine.blocks) - 2)
    with clock.timing(), reusing_buffers():  # as a run does
        sweep = npz.sweep(dev)
        block = select(effects := curve(sweep))
        rows = [row for split in (dev, test) for row in npz.evaluate(split, block)]
        measures = judge_assay(sweep, rows).measures
    names = [f"{split}.{name}" for split in SPLITS for name in ASSAY]
    return {"block": block, "curve": list(map(astuple, effects)), "measures": {n: astuple(measures[n]) for n in names}}


def patching(job: Json, clock: Clock) -> np.ndarray:
    checkpoint, engine = _load(job)
    clock.loaded()
    positions = "all" if job["part"] == "head" else "each"
    settings = Patching(kind="patching", materials="-", sites=[job["part"]], positions=positions)
    items = [item for item in read_items(Path(job["file"])) if item.split == "dev"]
    first = align(engine.tokens, items[:1], settings)
    sites = sites_of(checkpoint, settings, first[0])
    Patcher(engine, settings, first).sweep(sites[-1:])
    with clock.timing():
        rows = Patcher(engine, settings, align(engine.tokens, items, settings)).sweep(sites)
    margins = [[row["patched"][site.name] for row in rows] for site in sites]
    return np.reshape(margins, (checkpoint.layers, -1, len(items)))


def pretest(job: Json, clock: Clock) -> Json:
    checkpoint, engine = _load(job)
    built = {arm: read_lora(Path(folder), checkpoint) for arm, folder in job["arms"].items() if folder}
    arms = {"reference": zeros_like(built["edit"]), **built}
    clock.loaded()
    protocol, calls = _transcripts(job)
    observe(engine, arms, protocol, calls[:1])
    with clock.timing():
        observed: Json = observe(engine, arms, protocol, calls)["arms"]
    return observed


def fit(job: Json, clock: Clock) -> Json:
    checkpoint, engine = _load(job)
    clock.loaded()
    (protocol, calls), base = _transcripts(job), Updates(engine, [{}])
    edit = WriterSubspace(recipe="writer-subspace", transcripts="-", protocol="-", **job["recipe"])
    engine.within_memory(lambda: log_probs(engine, base, [(calls[0].tokens, calls[0].start)]))
    with clock.timing():
        fitted = run_recipe(Study(edit, checkpoint, engine, base, protocol, calls, sources=None))
    return {
        "subspaces": {path: np.sqrt(d.weights)[:, None] * d.basis for path, d in fitted.directions.items()},
        "guards": {path: d.guard for path, d in fitted.directions.items()},
        "diagnostics": [
            (fitted.diagnostics[f"attn.{name}"] + fitted.diagnostics[f"mlp.{name}"]) / 2
            for name in ("sign_auc", "leak", "leak_unguarded")
        ],
    }
