"""The guarded subspace of each writer's contrasts, from transcripts that pass a batch at a time."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from editledger.fitting.algebra import orthonormal, outside, unit
from editledger.fitting.diagnostics import Diagnostics
from editledger.fitting.study import Study, Writer
from editledger.fitting.tally import Tally
from editledger.models.positions import Point


@dataclass(frozen=True)
class Subspace:
    """One writer's, with what its check needs."""

    basis: Tensor
    weights: Tensor
    guard: Tensor
    unguarded: Tensor
    """The basis that there would be with no guard."""
    mean_contrast: Tensor


class Writes:
    """What one writer wrote in the fit split, at length 1."""

    def __init__(self, width: int, kinds: Collection[str]) -> None:
        self.contrasts = Tally(width)
        """A row for each task."""
        self.common = torch.zeros(1, width, dtype=torch.float64)
        self.preserved = {kind: Tally(width) for kind in kinds}

    def subspace(self, rank: int, guarded: Mapping[str, int | str], guard_common: bool, floor: float) -> Subspace:
        avoided = [unit(self.common) if guard_common else self.common[:0]]
        for kind, how in guarded.items():
            writes = self.preserved[kind]
            avoided.append(unit(writes.mean) if isinstance(how, str) else writes.top(how, f"the {kind!r} positions")[0])
        guard = orthonormal(torch.cat(avoided))
        top, energy = self.contrasts.top(rank, "the tasks' contrasts", guard)
        basis = torch.linalg.qr(outside(top, guard).T).Q.T
        unguarded, _ = self.contrasts.top(rank, "the tasks' contrasts")
        return Subspace(basis, (energy / energy[0]).clamp(floor, 1), guard, unguarded, self.contrasts.mean[0])


def tally_writes(study: Study, points: Sequence[Point], kinds: Collection[str]) -> dict[Writer, Writes]:
    found = {writer: Writes(study.checkpoint.matrix(writer.path).shape[0], kinds) for writer in study.writers}
    for batch, captured in study.in_batches(points, "output"):
        target, foil = study.contrasts(batch, "fit", needed=False)
        rows = {kind: _rows_of(batch, [kind]) for kind in kinds}
        for writer, own in found.items():
            writes = unit(captured["output"][writer.path])
            closing, going_on = target @ writes, foil @ writes
            own.contrasts.add(closing - going_on)
            own.common += (closing + going_on).sum(0)
            for kind, tally in own.preserved.items():
                tally.add(writes[rows[kind]])
    return found


def check_subspaces(
    study: Study, points: Sequence[Point], kinds: Collection[str], found: Mapping[Writer, Subspace]
) -> dict[str, float]:
    """`sign_auc`, `leak` and `leak_unguarded`, on the check split."""
    diagnostics = Diagnostics()
    for batch, captured in study.in_batches(points, "output"):
        target, foil = study.contrasts(batch, "check")
        preserved = _rows_of(batch, kinds)
        for writer, own in found.items():
            writes = unit(captured["output"][writer.path])
            along = writes @ own.basis.T
            scores = (target @ along - foil @ along) @ (own.weights * (own.basis @ own.mean_contrast))
            diagnostics.sign_auc(writer, scores)
            diagnostics.add(writer, "leak", along[preserved].norm(dim=1), rms=True)
            diagnostics.add(writer, "leak_unguarded", (writes @ own.unguarded.T)[preserved].norm(dim=1), rms=True)
    return diagnostics.means()


def _rows_of(points: Sequence[Point], kinds: Collection[str]) -> Tensor:
    return torch.tensor([row for row, point in enumerate(points) if point.kind in kinds], dtype=torch.long)
