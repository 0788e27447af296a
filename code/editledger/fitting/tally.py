"""Rows that arrive in batches, kept in a form that stops growing."""

import torch
from torch import Tensor

from editledger.fitting.algebra import leading, outside, top_directions


class Tally:
    """Gives the rows' mean and top directions. Once they outnumber their width, it holds only their Gram matrix."""

    def __init__(self, width: int) -> None:
        self.count = 0
        self._sum = torch.zeros(1, width, dtype=torch.float64)
        self._rows = torch.empty(0, width, dtype=torch.float64)
        self._gram: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        self.count += len(rows)
        self._sum += rows.sum(0)
        self._rows = torch.cat([self._rows, rows])
        if self.count >= self._rows.shape[1]:
            gram = self._rows.T @ self._rows
            self._gram = gram if self._gram is None else gram.add_(self._gram)
            self._rows = self._rows[:0].clone()

    @property
    def mean(self) -> Tensor:
        """As one row."""
        return self._sum / self.count

    def top(self, count: int, what: str, beside: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """As `top_directions`, of what is left of the rows `beside` an orthonormal basis."""
        beside = self._rows[:0] if beside is None else beside
        if self._gram is None:
            return top_directions(outside(self._rows, beside), count, what)
        return leading(outside(outside(self._gram, beside).T, beside), count, what)
