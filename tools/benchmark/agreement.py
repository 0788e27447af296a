"""How far our result lies from a peer's. Limits leave room for rounding, which in bfloat16 is far coarser."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.cases import Check
from benchmark.child import Json
from benchmark.peers.recall import preferred
from editledger.adapters.lora import read_lora
from editledger.formats.facts import Fact
from editledger.models.checkpoint import Checkpoint
from editledger.models.tokens import shared_length


def _limit(dtype: str, float32: float, bfloat16: float) -> float:
    return float32 if dtype == "float32" else bfloat16


def _gaps(ours: Any, theirs: Any) -> Any:
    if np.shape(ours) != np.shape(theirs):
        return np.array([math.inf])
    return np.abs(np.subtract(ours, theirs, dtype=np.float64))


def _paired(ours: Json, theirs: Json) -> tuple[list[Any], list[Any]]:
    keys = sorted(ours.keys() | theirs.keys())
    return [ours[key] for key in keys], [theirs[key] for key in keys]


def _forks(ours: Sequence[Sequence[Any]], theirs: Sequence[Sequence[Any]]) -> float:
    """Of the decisions that both sides took after the same text, the share that differ. One near tie forks a reply."""
    forks = sum(x != y for x, y in zip(ours, theirs, strict=True))
    return forks / max(1, forks + sum(map(shared_length, ours, theirs)))


def replies(dtype: str, ours: Json, theirs: Json) -> list[Check]:
    words = [[[text.split(" ") for text in arm] for arm in side] for side in _paired(ours, theirs)]
    return [Check("forks a word, worst arm", max(map(_forks, *words)), _limit(dtype, 0.001, 0.2))]


def random_replies(ours: Json, theirs: Json) -> list[Check]:
    """Random weights leave many near ties. By chance, every token would fork."""
    return [Check("forks a token, worst arm", max(map(_forks, *_paired(ours, theirs))), 0.5)]


def choices(dtype: str, ours: Json, theirs: Json) -> list[Check]:
    x, y = map(np.array, _paired(ours, theirs))  # [arms, tasks, choices]
    return [
        Check("share of choices that differ", float((x.argmax(-1) != y.argmax(-1)).mean()), _limit(dtype, 0.002, 0.15)),
        Check("median gap in nats", float(np.median(_gaps(x, y))), _limit(dtype, 1e-4, 0.5)),
        Check("ninth decile", float(np.quantile(_gaps(x, y), 0.9)), _limit(dtype, 1e-3, 1.5)),
        # A few openings amplify rounding. There stock SmolLM2 is 1e-3 from float64 in float32, and 9 in bfloat16.
        Check("largest", float(_gaps(x, y).max()), _limit(dtype, 0.05, 12)),
    ]


def assays(dtype: str, ours: Json, theirs: Json) -> list[Check]:
    limit = _limit(dtype, 0.002, 4)  # GPT-2's logits lie near -100, where bfloat16 steps by half a nat
    checks = [Check("curve, in nats", float(_gaps(ours["curve"], theirs["curve"]).max()), limit)]
    if ours["block"] != theirs["block"]:  # a near tie; measures of different blocks cannot be compared
        return [
            *checks,
            Check("blocks apart", abs(ours["block"] - theirs["block"]), _limit(dtype, 0, len(ours["curve"]))),
        ]
    return [
        *checks,
        Check("measures and intervals", float(_gaps(*_paired(ours["measures"], theirs["measures"])).max()), limit),
    ]


def maps(dtype: str, ours: Any, theirs: Any) -> list[Check]:
    """Each is [layers, heads or positions, items]. TransformerLens has no map of the last block's output."""
    missing = len(ours) - len(theirs)
    gaps = _gaps(ours[:-1] if missing == 1 else ours, theirs)
    return [Check("largest gap of any item's cell, in nats", float(gaps.max()), _limit(dtype, 0.001, 2))]


def pretests(dtype: str, ours: Json, theirs: Json) -> list[Check]:
    def column(name: str) -> tuple[list[Any], list[Any]]:
        return _paired(*({arm: figures[name] for arm, figures in side.items()} for side in (ours, theirs)))

    logs = np.concatenate([_gaps(*column(name)).ravel() for name in ("logp", "group.watch")])
    kl = _gaps(*column("kl")).sum() / np.sum(column("kl")[1])
    return [
        Check("largest gap in nats", float(logs.max()), _limit(dtype, 0.002, 2)),
        Check("KL, relative", float(kl), _limit(dtype, 0.01, 0.75)),
        Check("share of top tokens that differ", float((_gaps(*column("top")) > 0).mean()), _limit(dtype, 0.005, 0.15)),
    ]


def fits(dtype: str, ours: Json, theirs: Json) -> list[Check]:
    def apart(x: np.ndarray, y: np.ndarray) -> float:
        """Between x'x and y'y, which no choice of signs or of basis changes."""
        return float(np.linalg.norm(x.T @ x - y.T @ y) / np.linalg.norm(y.T @ y))

    limit = _limit(dtype, 0.002, 0.3)
    return [
        *(
            Check(f"{name}, relative", float(np.mean(list(map(apart, *_paired(ours[name], theirs[name]))))), limit)
            for name in ("subspaces", "guards")
        ),
        Check("diagnostics", float(_gaps(ours["diagnostics"], theirs["diagnostics"]).max()), limit),
    ]


def facts(checkpoint: Checkpoint, written: Sequence[Fact], ours: Json, theirs: Json) -> list[Check]:
    """The two edits differ, so each is put into stock transformers and asked the same questions."""
    asked = {
        "efficacy": [(own.prompt, own.target, own.old) for own in written],
        "paraphrase": [(prompt, own.target, own.old) for own in written for prompt in own.paraphrases],
        "neighbourhood": [(prompt, answer, own.target) for own in written for prompt, answer in own.neighbours],
    }
    job = {"model": str(checkpoint.folder), "dtype": "float32", "device": "cpu"}
    (mine, peers) = (preferred(job, changes, asked) for changes in (ours, theirs))
    return [
        Check(f"{kind}, {mine[kind]} against {peers[kind]}: share lost", (peers[kind] - mine[kind]) / len(own), 0.02)
        for kind, own in asked.items()
    ]


def searches(ours: Json, theirs: Json) -> list[Check]:
    """Each side tries other edits, but must begin from the same replies and measure as many trials."""
    differing = sum(x != y for x, y in zip(ours["replies"], theirs["replies"], strict=True))
    return [
        Check("base's replies that differ", differing, 0),
        Check("trials fewer", theirs["trials"] - ours["trials"], 0),
    ]


def updates(checkpoint: Checkpoint, ours: Json, theirs: Json) -> list[Check]:
    gaps = []
    for folders in zip(*_paired(ours, theirs), strict=True):
        for x, y in zip(*_paired(*(read_lora(Path(folder), checkpoint) for folder in folders)), strict=True):
            gaps.append(math.sqrt(abs(x.norm**2 + y.norm**2 - 2 * x.dot(y))) / y.norm)
    return [Check("updates, relative, worst matrix", float(np.max(gaps)), 0.01)]
