"""Figures that a recipe reports of its fit."""

from torch import Tensor

from editledger.fitting.study import Writer


class Diagnostics:
    """Figures on the check split, averaged over the layers of each kind of writer."""

    def __init__(self) -> None:
        self._seen: dict[str, list[float]] = {}

    def add(self, writer: Writer, name: str, values: Tensor, *, rms: bool = False) -> None:
        if len(values):
            figure = values.double().square().mean().sqrt() if rms else values.double().mean()
            self._seen.setdefault(f"{writer.kind}.{name}", []).append(float(figure))

    def sign_auc(self, writer: Writer, scores: Tensor) -> None:
        """How often a held-out contrast points the fitted way. Ties count half."""
        self.add(writer, "sign_auc", (scores.sign() + 1) / 2)

    def means(self) -> dict[str, float]:
        return {name: sum(values) / len(values) for name, values in sorted(self._seen.items())}
