"""Arithmetic that gives the same bytes on every processor.

BLAS sums in an order of its own choosing. Order cannot matter when the operands are integers and no sum
reaches 2^53, so operands are first rounded to a grid. All else here is one IEEE operation at a time.
"""

import hashlib
import math

import numpy as np

from editledger.models.stored import Array

Grid = tuple[Array, Array]
"""Integers, and for each row the power of two that restores its scale."""


def bits_for(terms: int) -> int:
    """The width of integers whose products can be summed `terms` at a time."""
    return min(24, (53 - (terms - 1).bit_length()) // 2)


def to_grid(rows: Array, bits: int) -> Grid:
    """No integer is above 2^bits."""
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
    return _inner(left := _operand(a), left if b is a else _operand(b))


def _operand(rows: Array) -> Grid:
    return to_grid(rows, bits_for(rows.shape[1]))


def _inner(a: Grid, b: Grid) -> Array:
    (left, left_unit), (right, right_unit) = a, b
    product: Array = left @ right.T * left_unit * right_unit.T
    return product + 0.0  # a sum of no weight is 0, never -0


def total(values: Array) -> float:
    return math.fsum(values.ravel().tolist())


def sum_of_squares(rows: Array) -> float:
    grid, unit = _operand(rows)
    return total(np.vecdot(grid, grid) * np.square(unit[:, 0]))


def extend_basis(basis: Array, candidates: Array) -> Array:
    """The candidates made orthonormal, to the basis and to each other. Dependent ones drop out."""
    rows = basis
    for vector in candidates[:, None].astype(np.float64):
        before = math.sqrt(sum_of_squares(vector))
        if len(rows):
            by_row, by_column = _operand(rows), _operand(rows.T)
            for _ in range(2):  # the second pass removes what rounding left of the first
                vector = vector - _inner(_operand(_inner(_operand(vector), by_row)), by_column)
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
