"""The guarded writer subspace from forward hooks, one transcript at a time and with no LM head."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmark.child import Clock, Json
from benchmark.peers.common import load


def _capture(model: Any, job: Json, count: int) -> dict[str, Tensor]:
    """By writer, a row for each point."""
    rows: dict[str, list[Tensor]] = defaultdict(list)

    def keep(path: str, _module: Any, _args: Any, output: Tensor) -> None:
        rows[path].append(output[0, positions])

    handles = [model.get_submodule(path).register_forward_hook(partial(keep, path)) for path in job["writers"]]
    for call, points in zip(job["calls"][:count], job["points"], strict=False):
        positions = torch.tensor([at for at, _ in points])
        model.base_model(input_ids=torch.tensor([call["tokens"][: positions.max() + 1]]), use_cache=False)
    for handle in handles:
        handle.remove()
    return {path: torch.cat(parts) for path, parts in rows.items()}


def _top(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Leading directions and energies from the smaller Gram matrix, which is faster than an SVD."""
    wide = len(rows) < rows.shape[1]
    energy, vectors = torch.linalg.eigh(rows @ rows.T if wide else rows.T @ rows)
    leading = vectors[:, -count:].flip(1).T
    return normalize(leading @ rows) if wide else leading, energy[-count:].flip(0)


def _fit(model: Any, job: Json) -> Json:
    recipe = job["recipe"]
    # The rows of each kind, by split and call. Each task here has one call.
    rows: dict[tuple[str, str], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    labels = [(i, kind) for i, points in enumerate(job["points"]) for _, kind in points]
    for row, (i, kind) in enumerate(labels):
        rows[job["splits"][job["calls"][i]["task"]], kind][i].append(row)

    def averager(split: str, kind: str) -> Tensor:
        both = sorted(rows[split, "close"].keys() & rows[split, "cont"].keys())
        means = torch.zeros(len(both), len(labels), dtype=torch.float64)
        for mean, i in zip(means, both, strict=True):
            mean[rows[split, kind][i]] = 1 / len(rows[split, kind][i])
        return means.to_sparse()

    def every(split: str, *kinds: str) -> list[int]:
        return [row for kind in kinds for own in rows[split, kind].values() for row in own]

    close, cont = averager("fit", "close"), averager("fit", "cont")
    held_out = averager("check", "close") - averager("check", "cont")
    subspaces, guards, diagnostics = {}, {}, []
    for path, outputs in _capture(model, job, len(job["calls"])).items():
        writes = normalize(outputs.double())
        closing, going_on = close @ writes, cont @ writes
        contrast = closing - going_on
        guarded = [_top(writes[every("fit", kind)], count)[0] for kind, count in recipe["guard"].items()]
        guard = torch.linalg.qr(torch.cat([(closing + going_on).mean(0, keepdim=True), *guarded]).T).Q.T
        basis, energy = _top(contrast - contrast @ guard.T @ guard, recipe["rank"])
        weighted = (energy / energy[0]).clamp(min=recipe["floor"]).sqrt()[:, None] * basis
        subspaces[path], guards[path] = weighted.numpy(), guard.numpy()

        signs = (held_out @ writes @ weighted.T @ (weighted @ contrast.mean(0))).sign()
        kept = writes[every("check", *recipe["guard"])]
        leaks = [(kept @ b.T).square().sum(1).mean().sqrt() for b in (basis, _top(contrast, recipe["rank"])[0])]
        diagnostics.append(torch.stack([(signs.mean() + 1) / 2, *leaks]))
    return {"subspaces": subspaces, "guards": guards, "diagnostics": torch.stack(diagnostics).mean(0).tolist()}


def hooks(job: Json, clock: Clock) -> Json:
    model = load(job)
    clock.loaded()
    with torch.inference_mode():
        _capture(model, job, 1)
        with clock.timing():
            return _fit(model, job)
