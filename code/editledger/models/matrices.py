"""One linear matrix of a checkpoint, as W[out, in] whatever its storage."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from editledger.errors import BadInput
from editledger.models import exact
from editledger.models.stored import FLOATS, Array, Stored

_TILE = 1 << 18
"""Weights in hand at once: few enough to stay in cache. Sums are grouped by tile, so it is part of the format."""
_BAND = 128
"""Rows of W that share one grid in a product. Part of the format too."""
NF4_STATE = "quant_state.bitsandbytes__nf4"


@dataclass(frozen=True)
class Matrix:
    """Stored as floats."""

    weight: Stored
    shape: tuple[int, int]
    transposed: bool = False

    def rows(self, first: int, last: int) -> Array:
        if self.transposed:
            return self.weight.whole().T[first:last].astype(np.float32)
        width = self.shape[1]
        return self.weight.read(first * width, (last - first) * width).astype(np.float32).reshape(-1, width)

    def whole(self) -> Array:
        return self.rows(0, self.shape[0])

    def _bands(self) -> Iterator[tuple[int, Array]]:
        whole = self.whole() if self.transposed else None
        for first in range(0, self.shape[0], _BAND):
            last = min(first + _BAND, self.shape[0])
            yield first, self.rows(first, last) if whole is None else whole[first:last]

    def squared_norm(self) -> float:
        size, width = math.prod(self.shape), self.weight.shape[1]
        step = max(1, _TILE // width) * width
        tiles = (self.weight.read(at, min(step, size - at)) for at in range(0, size, step))
        return math.fsum(exact.sum_of_squares(tile.astype(np.float32).reshape(-1, width)) for tile in tiles)

    def project(self, basis: Array) -> Array:
        """basis @ W: each band's product is exact, and bands are added in order."""
        bits = exact.bits_for(_BAND)
        grid, unit = exact.to_grid(basis, bits)
        product = np.zeros((len(basis), self.shape[1]))
        for first, band in self._bands():
            left = np.ascontiguousarray(grid[:, first : first + _BAND])
            for at in range(0, self.shape[1], step := _TILE // _BAND // 2):
                tile = band[:, at : at + step]
                weights, weight_unit = exact.to_grid(tile.reshape(1, -1), bits)
                product[:, at : at + step] += left @ weights.reshape(tile.shape) * weight_unit
        scaled: Array = product * unit
        return scaled


class Nf4Matrix(Matrix):
    """Stored as bitsandbytes NF4: a weight is its 4-bit code times its block's scale, in float32."""

    def __init__(self, name: str, tensors: dict[str, Stored]) -> None:
        self._parts = {part: tensors.get(f"{name}.{part}") for part in _PARTS}
        self._state = json.loads(tensors[f"{name}.{NF4_STATE}"].read().tobytes())
        self._block: int = self._state["blocksize"]
        packed = tensors[name]  # FSDP saves the same bytes under another dtype
        super().__init__(Stored(packed.file, "U8", (packed.end - packed.start,), packed.start, packed.end),
                         tuple(self._state["shape"]))  # fmt: skip

    def _part(self, name: str) -> Stored:
        if (part := self._parts[name]) is None:
            raise BadInput(f"An NF4 matrix in {self.weight.file.name} has no `{name}` tensor.")
        return part

    def _scales(self, first: int, count: int) -> Array:
        scales = self._part("absmax").read(first, count)
        if "nested_offset" not in self._state:
            return scales
        outer = self._part("nested_absmax").read()[np.arange(first, first + count) // self._state["nested_blocksize"]]
        nested: Array = self._part("nested_quant_map").read()[scales] * outer
        return nested + np.float32(self._state["nested_offset"])

    def _blocks(self, first: int, count: int) -> Array:
        """The packed bytes of whole blocks. A last short block is filled with the code for zero."""
        half = self._block // 2
        packed = self.weight.read(first * half, min(count * half, self.weight.shape[0] - first * half))
        short = count * half - len(packed)
        return np.pad(packed, (0, short), constant_values=0x77) if short else packed

    def rows(self, first: int, last: int) -> Array:
        start, stop = first * self.shape[1], last * self.shape[1]
        block = start // self._block
        count = -(-stop // self._block) - block
        pairs = _pairs(self._part("quant_map").read().tobytes()).take(self._blocks(block, count), mode="clip")
        values = pairs.view(np.float32).reshape(count, self._block)
        values *= self._scales(block, count)[:, None]
        return values.ravel()[start - block * self._block :][: stop - start].reshape(last - first, -1)

    def squared_norm(self) -> float:
        # Four weights to one look-up, and one multiplication to a block.
        squares = _squares(self._part("quant_map").read().tobytes())
        blocks, step = -(-math.prod(self.shape) // self._block), 8 * _TILE // self._block
        sums = []
        for first in range(0, blocks, step):
            count = min(step, blocks - first)
            codes = self._blocks(first, count).view("<u2").reshape(-1, self._block // 4)
            ones = np.ones(codes.shape[1], np.float32 if self._block <= 64 else np.float64)
            by_block = np.concatenate([squares.take(part, mode="clip") @ ones for part in np.array_split(codes, 8)])
            scales = self._scales(first, count).astype(np.float64)
            sums.append(float(np.cumsum(by_block * scales * scales)[-1]))  # a running sum has one order
        return math.fsum(sums) / _SQUARE_GRID


_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_SQUARE_GRID = 1 << 18  # 64 squared codes, each at most 1, then sum to 2^24: exact in float32


@cache
def _pairs(quant_map: bytes) -> Array:
    """For each byte, its two float32 codes as one item; the high nibble comes first."""
    codes, byte = np.frombuffer(quant_map, np.float32), np.arange(256)
    return np.stack([codes[byte >> 4], codes[byte & 15]], axis=1).view(np.uint64).ravel()


@cache
def _squares(quant_map: bytes) -> Array:
    """For each two bytes, the sum of their four squared codes, as an integer on the grid."""
    squared = np.square(_pairs(quant_map).view(np.float32).astype(np.float64)).reshape(256, 2)
    by_byte = squared[:, 0] + squared[:, 1]
    squares: Array = np.rint((by_byte[:, None] + by_byte) * _SQUARE_GRID).astype(np.float32)
    return squares.ravel()


def open_matrix(name: str, tensors: dict[str, Stored], transposed: bool) -> Matrix:
    weight = tensors[name]
    if f"{name}.{NF4_STATE}" in tensors:
        return Nf4Matrix(name, tensors)
    if weight.dtype not in FLOATS:
        raise BadInput(f"{name} is stored as {weight.dtype}. Bases are float32, bfloat16, float16 or NF4.")
    rows, columns = weight.shape
    return Matrix(weight, (columns, rows) if transposed else (rows, columns), transposed)
