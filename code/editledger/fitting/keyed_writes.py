"""Each writer's key and mean contrast, from transcripts that pass a batch at a time."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from editledger.fitting.diagnostics import Diagnostics
from editledger.fitting.study import Study, Writer
from editledger.fitting.tally import Regression
from editledger.models.positions import Point


@dataclass(frozen=True)
class Keyed:
    """One writer's: the vector that it is to write, as strongly as the key fires."""

    key: Tensor
    vector: Tensor


def fit_keys(study: Study, points: Sequence[Point], kinds: Collection[str], penalty: float) -> dict[Writer, Keyed]:
    regressions = {writer: Regression() for writer in study.writers}
    sums = {
        writer: torch.zeros(study.checkpoint.matrix(writer.path).shape[0], dtype=torch.float64)
        for writer in study.writers
    }
    tasks = 0
    for batch, captured in study.in_batches(points, "input", "output"):
        target, foil = study.contrasts(batch, "fit", needed=False)
        fires = _fires(batch, kinds)
        tasks += len(target)
        for writer, regression in regressions.items():
            regression.add(captured["input"][writer.path], fires)
            sums[writer] += ((target - foil) @ captured["output"][writer.path].double()).sum(0)
    return {writer: Keyed(regressions.pop(writer).solve(penalty), sums[writer] / tasks) for writer in study.writers}


def check_keys(
    study: Study, points: Sequence[Point], kinds: Collection[str], found: Mapping[Writer, Keyed]
) -> dict[str, float]:
    """`key_on_target`, `key_elsewhere` and `sign_auc`, on the check split."""
    diagnostics = Diagnostics()
    for batch, captured in study.in_batches(points, "input", "output"):
        target, foil = study.contrasts(batch, "check")
        fires = _fires(batch, kinds)
        for writer, own in found.items():
            fired = captured["input"][writer.path].double() @ own.key
            scores = (target - foil) @ captured["output"][writer.path].double() @ own.vector
            diagnostics.add(writer, "key_on_target", fired[fires])
            diagnostics.add(writer, "key_elsewhere", fired[~fires], rms=True)
            diagnostics.sign_auc(writer, scores)
    return diagnostics.means()


def _fires(points: Sequence[Point], kinds: Collection[str]) -> Tensor:
    """A position of these kinds may stand again as background, or as another kind."""
    firing = {(id(point.call), point.position) for point in points if point.kind in kinds}
    return torch.tensor([(id(point.call), point.position) in firing for point in points])
