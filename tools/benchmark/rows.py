"""Each row's inputs, peers and target."""

import shutil
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmark import agreement, entries, inputs, synthetic
from benchmark.cases import Case, Options, Side, Unmeasured
from benchmark.child import Json
from benchmark.inputs import GPT2, SMOL, base
from editledger.adapters import controls
from editledger.adapters.directions import read_directions
from editledger.models.checkpoint import Checkpoint
from editledger.models.positions import Reader, split_of
from editledger.models.stored import tensor_bytes
from editledger.models.tokens import Call, Tokens
from editledger.record.files import json_lines


def _ours(target: str) -> Side:
    return Side("editledger", f"ours.{target}")


def _batched(peer: Side, options: Options, short: int, long: int) -> list[Side]:
    sizes = options.batch or [long if options.long else short]
    return [replace(peer, name=f"{peer.name}, batches of {size}", settings={"batch": size}) for size in sizes]


def generation(options: Options, scratch: Path) -> Iterator[Case]:
    (checkpoint, job, label), tasks = base(options), inputs.questions(options)
    job |= entries.frozen_edit(scratch / "workspace", checkpoint, options.dtype, tasks=tasks, controls=options.arms - 3)
    job |= {"tasks": tasks, "budget": entries.TOKENS, "stops": sorted(Tokens(checkpoint).stops)}
    peers = _batched(Side("PEFT arm by arm", "peers.generation:arm_by_arm"), options, 120, 24)
    peers += _batched(Side("PEFT mixed", "peers.generation:mixed"), options, 180, 24)
    if shutil.which("llama-server") and options.dtype == "float32" and not options.nf4:
        peers += _batched(Side("llama.cpp", "peers.with_llama_cpp:arm_by_arm"), options, 32, 8)
    target = 5 if options.arms >= 22 else 4
    title = f"Generation: {len(job['arms'])} arms, {len(tasks)} tasks, {label}"
    yield Case(title, target, job, _ours("stage:replies"), peers, partial(agreement.replies, options.dtype))


def choice(options: Options, scratch: Path) -> Iterator[Case]:
    (checkpoint, job, label), tasks = base(options), inputs.pairs(options)
    job |= entries.frozen_edit(scratch / "workspace", checkpoint, options.dtype, tasks=tasks) | {"tasks": tasks}
    peers = _batched(Side("lm-eval", "peers.choice:lm_eval", own_environment=True), options, 128, 4)
    title = f"Choice: {len(job['arms'])} arms, {len(tasks)} {'BLiMP' if options.blimp else 'clause'} pairs, {label}"
    yield Case(title, 3, job, _ours("stage:choices"), peers, partial(agreement.choices, options.dtype))


def assay(options: Options, scratch: Path) -> Iterator[Case]:
    families = [asdict(family) for family in inputs.families(options)]
    peers = [
        Side("nnsight", "peers.with_nnsight:assay", {"skip": False}, own_environment=True),
        Side("nnsight, skipping blocks up to the patch", "peers.with_nnsight:assay", {"skip": True}, True),
    ]
    lens = Side("TransformerLens", "peers.with_transformer_lens:assay", own_environment=True)
    for model in [options.model] if options.model else [GPT2, SMOL]:
        checkpoint, job, label = base(options, model)
        job |= {"families": families, "blocks": checkpoint.architecture.blocks, "seed": 0}
        title = f"Assay: {len(families)} families, {label}"
        # TransformerLens cannot split GPT-2's fused attention weights once they are quantised.
        able = peers if options.nf4 and checkpoint.architecture.transposed else [*peers, lens]
        yield Case(title, 3, job, _ours("studies:assay"), able, partial(agreement.assays, options.dtype))


def patching(options: Options, scratch: Path) -> Iterator[Case]:
    items = inputs.items(options)
    (file := scratch / "items.jsonl").write_bytes(json_lines([*items, items[0] | {"id": "unused", "split": "test"}]))
    peers = [
        Side("nnsight, batched and resuming", "peers.with_nnsight:patching", own_environment=True),
        Side("TransformerLens", "peers.with_transformer_lens:patching", own_environment=True, own_target=10),
    ]
    for model in [options.model] if options.model else [GPT2, SMOL]:
        checkpoint, job, label = base(options, model)
        architecture = checkpoint.architecture
        job |= {"items": items, "file": str(file), "blocks": architecture.blocks, "writer": architecture.attn}
        for part, name in (("head", "every head"), ("block", "every layer and position")):
            title = f"Patching {name}: {len(items)} items, {label}"
            compare = partial(agreement.maps, options.dtype)
            yield Case(title, 4, job | {"part": part}, _ours("studies:patching"), peers, compare)


def _transcripts(tokens: Tokens, calls: list[Call]) -> Json:
    """Peers are handed the positions, which our side must find for itself while it is timed."""
    protocol = inputs.protocol(close := calls[0].tokens[-1])
    reader = Reader(protocol, tokens)
    return {
        "protocol": protocol.model_dump(mode="json", exclude_defaults=True),
        "watch": close,
        "calls": [asdict(call) for call in calls],
        "points": [[(point.position, point.kind) for point in reader.points([call])] for call in calls],
        "splits": {call.task: split_of(call.task) for call in calls},
    }


def pretest(options: Options, scratch: Path) -> Iterator[Case]:
    checkpoint, job, label = base(options)
    calls = inputs.calls(tokens := Tokens(checkpoint), options, options.scaled(12), turns=8, split="check")
    job |= entries.frozen_edit(scratch / "workspace", checkpoint, options.dtype, references=1)
    job |= _transcripts(tokens, calls)
    peers = _batched(Side("PEFT forwards", "peers.pretest:arm_by_arm"), options, 2, 4)
    title = f"Pre-test: {len(job['arms'])} arms, {len(calls)} calls, {label}"
    yield Case(title, 3.5, job, _ours("studies:pretest"), peers, partial(agreement.pretests, options.dtype))


def fit(options: Options, scratch: Path) -> Iterator[Case]:
    checkpoint, job, label = base(options)
    calls = inputs.calls(tokens := Tokens(checkpoint), options, options.scaled(240, least=12), turns=1)
    guard = dict.fromkeys(("turn", "comma", "copula", "word"), 2)
    recipe = {"layers": entries.edited_layers(checkpoint), "rank": entries.RANK, "guard": guard, "floor": 0.03}
    job |= _transcripts(tokens, calls) | {"recipe": recipe, "writers": entries.writers(checkpoint)}
    peers = [Side("Forward hooks", "peers.fit:hooks")]
    title = f"Fit: {len(calls)} transcripts, {len(job['writers'])} writers, {label}"
    yield Case(title, 2.5, job, _ours("studies:fit"), peers, partial(agreement.fits, options.dtype))


def _gemma(options: Options, layers: int, device: str) -> tuple[Checkpoint, Json, str]:
    checkpoint = synthetic.gemma(options.cache, options.layers or layers, options.tiny)
    label = f"{'a tiny Gemma 4' if options.tiny else 'Gemma 4 31B shapes'}, {checkpoint.layers} layers, NF4"
    return checkpoint, {"model": str(checkpoint.folder), "dtype": "bfloat16", "device": device}, label


def build(options: Options, scratch: Path) -> Iterator[Case]:
    checkpoint, job, label = _gemma(options, 12, "cpu")
    job |= entries.frozen_edit(scratch / "workspace", checkpoint, job["dtype"], controls=(count := 7))
    # The peer is handed the controls' bases, since no other tool draws them as we do.
    given = {}
    for path, direction in read_directions(Path(job["directions"])).items():
        drawn = controls.random_bases(path, direction, controls.seeds(path, 0, count, checkpoint))
        given[f"{path}:bases"] = np.stack([direction.basis, *drawn], dtype=np.float32)
        given[f"{path}:weights"] = direction.weights
    (bases := scratch / "bases.safetensors").write_bytes(tensor_bytes(given))
    for file in checkpoint.files:  # into the page cache, or the side that runs first would pay for the disk
        with file.open("rb") as stream:
            while stream.read(1 << 24):
                pass
    yield Case(
        f"Cold build: an edit and {count} controls, {label}",
        3,
        job | {"bases": str(bases), "writers": entries.writers(checkpoint)},
        _ours("build:cold"),
        [Side("transformers and PEFT", "peers.build:load_and_save")],
        partial(agreement.updates, checkpoint),
        [Side("editledger, warm rebuild", "ours.build:warm"), Side("Hashing the files", "peers.floor:hash_files")],
        memory_target=2 * 10**9,
        has_products=False,
    )


def gpu(options: Options, scratch: Path) -> Iterator[Case]:
    if not (torch.cuda.is_available() or options.tiny):
        raise Unmeasured("no CUDA device")
    checkpoint, job, label = _gemma(options, 60, "cuda" if torch.cuda.is_available() else "cpu")
    # Speed does not depend on the size, and a large edit stands out from bfloat16's noise in the check.
    job |= entries.frozen_edit(scratch / "workspace", checkpoint, job["dtype"], controls=1, size=0.2)
    shape = options.scaled(120), 128 if options.long else 32
    job |= {"prompts": np.random.default_rng(0).integers(checkpoint.config["vocab_size"], size=shape).tolist()}
    title = f"One decoding step on {job['device']}: {len(job['arms'])} arms x {shape[0]} rows, {label}"
    peers = [Side("PEFT mixed", "peers.generation:mixed_step")]
    yield Case(title, 2, job | {"steps": 32}, _ours("stage:step"), peers, agreement.random_replies, has_products=False)
