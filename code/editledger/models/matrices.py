"""One linear matrix of a checkpoint, as W[out, in] whatever its storage.

Work goes by tiles that stay in the processor's cache. Sums are grouped by them, so their sizes are part of the format.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from editledger.errors import BadInput
from editledger.models import exact
from editledger.models.stored import FLOATS, Array, Stored

_WEIGHTS = 1 << 18
_BAND = 128
"""Rows in one exact product, which leaves 46 of float64's 53 bits to its operands."""
_COLUMNS = 1024
NF4_STATE = "quant_state.bitsandbytes__nf4"

Tiles = Iterator[tuple[slice, slice, Array]]
"""Rows, columns, and their weights as [strips, rows, columns of a strip]."""


class Matrix:
    """Reads rows of a matrix that is stored as floats, and computes its norm and projections exactly."""

    _basis_bits = 23

    def __init__(self, weight: Stored, shape: tuple[int, int], transposed: bool = False) -> None:
        self.weight, self.shape, self._transposed = weight, shape, transposed

    def rows(self, first: int, last: int) -> Array:
        if self._transposed:
            return self.weight.whole().T[first:last].astype(np.float32)
        width = self.shape[1]
        return self.weight.read(first * width, (last - first) * width).astype(np.float32, copy=False).reshape(-1, width)

    def whole(self) -> Array:
        return self.rows(0, self.shape[0])

    def squared_norm(self) -> float:
        size, width = math.prod(self.shape), self.weight.shape[1]
        step = max(1, _WEIGHTS // width) * width
        tiles = (self.weight.read(at, min(step, size - at)) for at in range(0, size, step))
        return math.fsum(exact.sum_of_squares(tile.astype(np.float32, copy=False).reshape(-1, width)) for tile in tiles)

    def project(self, basis: Array) -> Array:
        """basis @ W: each tile's product is exact, and bands are added in order."""
        columns = np.ascontiguousarray(exact.snapped(basis, self._basis_bits).T)
        product = np.zeros((self.shape[1], len(basis)))
        for rows, at, tile in self._tiles():
            product[at] += (tile.mT @ columns[rows]).reshape(-1, len(basis))
        return product.T

    def _bands(self) -> Iterator[slice]:
        return (slice(first, min(first + _BAND, self.shape[0])) for first in range(0, self.shape[0], _BAND))

    def _tiles(self) -> Tiles:
        whole = self.whole() if self._transposed else None
        for rows in self._bands():
            band = self.rows(rows.start, rows.stop) if whole is None else whole[rows]
            for at in range(0, self.shape[1], _COLUMNS):
                tile = band[:, at : at + _COLUMNS]
                yield rows, slice(at, at + _COLUMNS), exact.snapped(tile.reshape(1, -1), 23).reshape(1, *tile.shape)


class Nf4Matrix(Matrix):
    """Stored as bitsandbytes NF4: a weight is its 4-bit code times its block's scale."""

    _basis_bits = 15  # beside 16 for a code and 15 for a scale

    def __init__(self, name: str, tensors: dict[str, Stored]) -> None:
        self._name, self._tensors = name, tensors
        self._state = json.loads(self._part(NF4_STATE).read().tobytes())
        self._block: int = self._state["blocksize"]
        self._codes = self._part("quant_map").read()
        packed = tensors[name]  # FSDP saves the same bytes under another dtype
        as_bytes = Stored(packed.file, "U8", (packed.end - packed.start,), packed.start, packed.end)
        super().__init__(as_bytes, tuple(self._state["shape"]))

    def _part(self, part: str) -> Stored:
        if (name := f"{self._name}.{part}") not in self._tensors:
            raise BadInput(f"The NF4 checkpoint lacks {name}.")
        return self._tensors[name]

    def _scales(self, first: int, count: int) -> Array:
        scales = self._part("absmax").read(first, count)
        if "nested_offset" not in self._state:
            return scales
        outer = np.arange(first, first + count) // self._state["nested_blocksize"]
        nested: Array = self._part("nested_quant_map").read()[scales] * self._part("nested_absmax").read()[outer]
        return nested + np.float32(self._state["nested_offset"])

    def _packed(self, first: int, count: int) -> Array:
        """The bytes of whole blocks, a row each. A last short block is filled with the code for zero."""
        half = self._block // 2
        packed = self.weight.read(first * half, min(count * half, self.weight.shape[0] - first * half))
        short = count * half - len(packed)
        return (np.pad(packed, (0, short), constant_values=0x77) if short else packed).reshape(count, half)

    def rows(self, first: int, last: int) -> Array:
        start, stop = first * self.shape[1], last * self.shape[1]
        block = start // self._block
        count = -(-stop // self._block) - block
        codes = _by_byte(self._codes)[self._packed(block, count)].reshape(count, -1)
        values: Array = (codes * self._scales(block, count)[:, None]).ravel()
        return values[start - block * self._block :][: stop - start].reshape(last - first, -1)

    def _tiles(self) -> Tiles:
        """Codes and scales are put on grids apart, which spares a pass. BLAS takes a narrow strip without a copy."""
        across, ragged = divmod(self.shape[1], self._block)
        if ragged or self._block > _COLUMNS:
            yield from super()._tiles()
            return
        pairs = _by_byte(exact.snapped(self._codes[None], 16)[0]).view(np.complex128)[:, 0]  # two weights a look-up
        step = 2 * _COLUMNS // self._block  # in smaller steps, threads queue for the interpreter
        buffer = np.empty(_BAND * step * self._block // 2, np.complex128)
        for rows in self._bands():
            blocks = rows.start * across, (rows.stop - rows.start) * across
            packed = self._packed(*blocks).reshape(-1, across, self._block // 2).swapaxes(0, 1)
            scales = exact.snapped(self._scales(*blocks).reshape(-1, across).T.copy(), 15)[:, :, None]
            for at in range(0, across, step):
                own = packed[at : at + step]
                tile = pairs.take(own, mode="wrap", out=buffer[: own.size].reshape(own.shape)).view(np.float64)
                tile *= scales[at : at + step]
                yield rows, slice(at * self._block, (at + step) * self._block), tile

    def squared_norm(self) -> float:
        # Four weights to one look-up, and one multiplication to a block.
        squares = _squares(self._codes.tobytes(), self._block)
        blocks, step = -(-math.prod(self.shape) // self._block), 8 * _WEIGHTS // self._block
        ones, sums = np.ones(self._block // 4, squares.dtype), []
        for first in range(0, blocks, step):
            count = min(step, blocks - first)
            parts = np.array_split(self._packed(first, count).view("<u2"), 2)
            by_block = np.concatenate([squares.take(part, mode="wrap") @ ones for part in parts])
            scales = self._scales(first, count).astype(np.float64)
            sums.append(float(np.cumsum(by_block * scales * scales)[-1]))  # a running sum has one order
        return math.fsum(sums) / _SQUARE_GRID


_SQUARE_GRID = 1 << 18  # 64 squared codes, each at most 1, then sum to 2^24: exact in float32


class Experts(Matrix):
    """The same matrix of each of a block's experts, side by side."""

    def __init__(self, experts: list[Matrix]) -> None:
        self._experts = experts
        self.count = len(experts)
        super().__init__(experts[0].weight, (experts[0].shape[0], sum(expert.shape[1] for expert in experts)))

    def rows(self, first: int, last: int) -> Array:
        return np.hstack([expert.rows(first, last) for expert in self._experts])

    def squared_norm(self) -> float:
        return math.fsum(expert.squared_norm() for expert in self._experts)

    def project(self, basis: Array) -> Array:
        return np.hstack([expert.project(basis) for expert in self._experts])


def open_experts(names: list[str], tensors: dict[str, Stored], transposed: bool) -> Experts:
    """From a tensor for each expert, or from one that stacks them all."""
    stack = tensors[names[0]]
    if len(stack.shape) == 2:
        return Experts([open_matrix(name, tensors, transposed) for name in names])
    size = (stack.end - stack.start) // stack.shape[0]
    slices = [
        replace(stack, shape=stack.shape[1:], start=at, end=at + size) for at in range(stack.start, stack.end, size)
    ]
    return Experts([open_matrix(names[0], {names[0]: own}, transposed) for own in slices])


def _by_byte(codes: Array) -> Array:
    """For each byte, its two codes. The high nibble comes first."""
    byte = np.arange(256)
    return np.stack([codes[byte >> 4], codes[byte & 15]], axis=1)


@cache
def _squares(codes: bytes, block: int) -> Array:
    """For each two bytes, the sum of their four squared codes, as an integer on the grid."""
    high, low = np.square(_by_byte(np.frombuffer(codes, np.float32).astype(np.float64))).T
    squares: Array = np.rint(((high + low)[:, None] + (high + low)) * _SQUARE_GRID)
    return squares.astype(np.float32 if block <= 64 else np.float64).ravel()


def open_matrix(name: str, tensors: dict[str, Stored], transposed: bool) -> Matrix:
    weight = tensors[name]
    if f"{name}.{NF4_STATE}" in tensors:
        return Nf4Matrix(name, tensors)
    if weight.dtype not in FLOATS:
        raise BadInput(f"{name} is stored as {weight.dtype}. Bases are float32, bfloat16, float16 or NF4.")
    rows, columns = weight.shape
    return Matrix(weight, (columns, rows) if transposed else (rows, columns), transposed)
