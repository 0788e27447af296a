"""Figures that a recipe reports of its fit."""

import torch
from torch import Tensor

from editledger.fitting.study import Writer


class Diagnostics:
    """Figures on the check split, averaged over the layers of each kind of writer."""

    def __init__(self) -> None:
        self._seen: dict[tuple[Writer, str, bool], list[Tensor]] = {}

    def add(self, writer: Writer, name: str, values: Tensor, *, rms: bool = False) -> None:
        """A writer's values may come in several batches."""
        if len(values):
            self._seen.setdefault((writer, name, rms), []).append(values.double())

    def sign_auc(self, writer: Writer, scores: Tensor) -> None:
        """How often a held-out contrast points the fitted way. Ties count half."""
        self.add(writer, "sign_auc", (scores.sign() + 1) / 2)

    def means(self) -> dict[str, float]:
        by_layer: dict[str, list[float]] = {}
        for (writer, name, rms), batches in self._seen.items():
            values = torch.cat(batches)
            figure = values.square().mean().sqrt() if rms else values.mean()
            by_layer.setdefault(f"{writer.kind}.{name}", []).append(float(figure))
        return {name: sum(figures) / len(figures) for name, figures in sorted(by_layer.items())}
