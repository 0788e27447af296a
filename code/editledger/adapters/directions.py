"""What a fit leaves behind, and all that the build needs of it."""

from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np

from editledger.errors import BadInput
from editledger.models.stored import Array, narrowed, read_tensors, tensor_bytes


@dataclass(frozen=True)
class Direction:
    """dW = basis' diag(weights) keys. Without keys, basis @ W stands in: W's own writes are rescaled."""

    basis: Array
    """[rank, out], orthonormal."""
    weights: Array
    """[rank]"""
    keys: Array | None = None
    """[rank, in]"""
    guard: Array | None = None
    """[g, out]: directions that controls keep clear of, as they do of the basis."""
    share: float | None = None
    """If given, |dW| is first normalised to share * |W|."""

    @property
    def avoided(self) -> Array:
        return self.basis if self.guard is None else np.concatenate([self.basis, self.guard])

    def validate(self, path: str, shape: tuple[int, int]) -> None:
        rank = len(self.weights)
        expected = {"basis": (rank, shape[0]), "weights": (rank,), "keys": (rank, shape[1]), "share": ()}
        expected["guard"] = (0 if self.guard is None else len(self.guard), shape[0])
        for name, wanted in expected.items():
            if (values := getattr(self, name)) is None:
                continue
            if np.shape(values) != wanted:
                raise BadInput(f"The {name} for {path} has shape {np.shape(values)}, where {wanted} is needed.")
            if not np.isfinite(values).all():
                raise BadInput(f"The {name} for {path} holds values that are not finite.")
        if not rank or not np.allclose(self.basis @ self.basis.T, np.eye(rank), atol=1e-3):
            raise BadInput(f"The basis for {path} must have orthonormal rows, and at least one.")


Directions = dict[str, Direction]
"""By the matrix's path in the model."""


@dataclass(frozen=True)
class Solution:
    """The contents of directions.safetensors."""

    directions: Directions = field(default_factory=dict)
    tensors: dict[str, Array] = field(default_factory=dict)
    """Under names that only the recipe knows."""


_OWN = "recipe"
"""Stands for a matrix's path in the names of a recipe's own tensors."""


def solution_bytes(solution: Solution) -> bytes:
    stored = {f"{_OWN}:{name}": narrowed([values])[0] for name, values in solution.tensors.items()}
    for path, direction in solution.directions.items():
        parts = {part.name: getattr(direction, part.name) for part in fields(direction)}
        stored |= {f"{path}:{name}": np.asarray(own, np.float32) for name, own in parts.items() if own is not None}
    return tensor_bytes(stored)


def read_directions(file: Path) -> Directions:
    return read_solution(file).directions


def read_solution(file: Path) -> Solution:
    parts: dict[str, dict[str, Array]] = {}
    for name, values in read_tensors(file).items():
        path, _, part = name.rpartition(":")
        parts.setdefault(path, {})[part] = values
    tensors = parts.pop(_OWN, {})
    directions = {
        path: Direction(
            p["basis"],
            p["weights"],
            p.get("keys"),
            p.get("guard"),
            float(p["share"]) if "share" in p else None,
        )
        for path, p in parts.items()
    }
    return Solution(directions, tensors)
