"""Rows that arrive in batches, kept in a form that stops growing."""

import torch
from torch import Tensor

from editledger.fitting.algebra import leading, outside, ridge, solve_with_ridge, top_directions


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


class Regression:
    """Gives `ridge` of all its rows. Once they take more memory than their Gram matrix, it holds only that."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._squared_norms: list[Tensor] = []
        self._gram: Tensor | None = None
        self._overlap: Tensor | None = None

    def add(self, rows: Tensor, targets: Tensor) -> None:
        self._waiting.append((rows, targets))
        if self._gram is None and sum(own.nbytes for own, _ in self._waiting) < 8 * rows.shape[1] ** 2:
            return
        x, y = self._taken()
        self._squared_norms.append(x.square().sum(1))
        self._gram = x.T @ x if self._gram is None else self._gram.addmm_(x.T, x)
        self._overlap = x.T @ y if self._overlap is None else self._overlap.addmv_(x.T, y)

    def solve(self, penalty: float) -> Tensor:
        """Once only, since it uses up what is held."""
        if self._gram is None or self._overlap is None:
            return ridge(*self._taken(), penalty)
        return solve_with_ridge(self._gram, self._overlap, penalty * float(torch.cat(self._squared_norms).median()))

    def _taken(self) -> tuple[Tensor, Tensor]:
        x, y = (torch.cat(column).double() for column in zip(*self._waiting, strict=True))
        self._waiting = []
        return x, y
