"""Arithmetic that gives the same bytes on every processor.

BLAS sums in an order of its own choosing. Order cannot matter when the operands are integers and no sum
reaches 2^53, so operands are first rounded to a grid. All else here is one IEEE operation at a time.
"""

import hashlib
import math

import numpy as np

from editledger.models.stored import Array


def bits_for(terms: int) -> int:
    """The width of integers whose products can be summed `terms` at a time."""
    return min(24, (53 - (terms - 1).bit_length()) // 2)


def to_grid(rows: Array, bits: int) -> tuple[Array, Array]:
    """Integers of at most 2^bits, and for each row the power of two that restores its scale."""
    largest = np.maximum(rows.max(axis=1, keepdims=True), -rows.min(axis=1, keepdims=True))
    exponent = np.maximum(np.frexp(largest)[1], -100) - bits
    scaled = rows * np.ldexp(rows.dtype.type(1), -exponent)
    return np.rint(scaled, out=scaled).astype(np.float64, copy=False), np.ldexp(1.0, exponent)


def snapped(rows: Array, bits: int) -> Array:
    """The rows on their grids, at their own scale."""
    grid, unit = to_grid(rows, bits)
    grid *= unit
    return grid


def inner(a: Array, b: Array) -> Array:
    """a @ b.T"""
    bits = bits_for(a.shape[1])
    left, left_unit = to_grid(a, bits)
    right, right_unit = (left, left_unit) if b is a else to_grid(b, bits)
    product: Array = left @ right.T * left_unit * right_unit.T
    return product + 0.0  # a sum of no weight is 0, never -0


def total(values: Array) -> float:
    return math.fsum(values.ravel().tolist())


def sum_of_squares(rows: Array) -> float:
    grid, unit = to_grid(rows, bits_for(rows.shape[1]))
    return total(np.vecdot(grid, grid) * np.square(unit[:, 0]))


def extend_basis(basis: Array, candidates: Array) -> Array:
    """The candidates made orthonormal, to the basis and to each other. Dependent ones drop out."""
    rows = basis
    for vector in candidates[:, None].astype(np.float64):
        before = math.sqrt(sum_of_squares(vector))
        for _ in range(2 if len(rows) else 0):  # the second pass removes what rounding left of the first
            vector = vector - inner(inner(vector, rows), rows.T)
        if (length := math.sqrt(sum_of_squares(vector))) > 1e-4 * before:
            rows = np.concatenate([rows, vector / length])
    return rows[len(basis) :]


def _stream(seed: int | str, size: int) -> bytes:
    return hashlib.shake_256(f"editledger {seed}".encode()).digest(size)


def draw_normal(seed: int | str, rows: int, columns: int) -> Array:
    """Nearly Gaussian integers: each is a centred sum of eight bytes of a hash."""
    draws = np.frombuffer(_stream(seed, 8 * rows * columns), np.uint8).reshape(8, rows, columns)
    centred: Array = draws.sum(axis=0, dtype=np.int32) - 1020.0
    return centred


def draw_signed_permutation(seed: int, size: int) -> tuple[Array, Array]:
    draws = np.frombuffer(_stream(seed, 8 * size), "<u8")
    return np.argsort(draws >> 1, kind="stable"), np.where(draws & 1, -1, 1)
