"""Tensors as they lie in safetensors files, read a slice at a time."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from threadpoolctl import threadpool_info, threadpool_limits

from editledger.errors import BadInput

Array = NDArray[Any]
FLOATS = ("F32", "F16", "BF16")
# numpy has no bfloat16. It is the upper half of a float32, and is held as one.
_DTYPES = {
    name: np.dtype(code) for name, code in {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8", "U8": "u1"}.items()
}
T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Stored:
    """Where one tensor's bytes lie in a file."""

    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    def read(self, first: int = 0, count: int | None = None) -> Array:
        """Elements in storage order. They are copied, not mapped, so that they leave memory with the slice."""
        dtype = _DTYPES[self.dtype]
        values = np.empty(math.prod(self.shape) if count is None else count, dtype)
        with self.file.open("rb", buffering=0) as file:
            file.seek(self.start + first * dtype.itemsize)
            file.readinto(values.view(np.uint8).data)
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32) if self.dtype == "BF16" else values

    def whole(self) -> Array:
        return self.read().reshape(self.shape)

    def sha256(self) -> str:
        digest = hashlib.sha256(f"{self.dtype}{list(self.shape)}".encode())
        buffer = memoryview(bytearray(min(self.end - self.start, 1 << 18)))
        with self.file.open("rb", buffering=0) as file:
            file.seek(self.start)
            for at in range(self.start, self.end, len(buffer) or 1):
                piece = buffer[: self.end - at]
                file.readinto(piece)
                digest.update(piece)
        return digest.hexdigest()


def read_header(file: Path) -> dict[str, Stored]:
    try:
        with safe_open(file, "numpy"):  # validates the header and its offsets
            pass
    except (SafetensorError, OSError) as error:
        if file.is_file() and file.stat().st_size < 1024 and b"git-lfs" in file.read_bytes():
            raise BadInput(f"{file.name} is a Git LFS pointer, and holds no weights. Run `git lfs pull`.") from None
        raise BadInput(f"{file.name} is not a whole safetensors file ({error}). Fetch it again.") from None
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(size))
    header.pop("__metadata__", None)
    return {
        name: Stored(file, about["dtype"], tuple(about["shape"]), *(8 + size + at for at in about["data_offsets"]))
        for name, about in header.items()
    }


def in_parallel(work: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """One item to a thread, with as many threads as BLAS would have taken for itself."""
    threads = min([8, *(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")])
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def read_tensors(file: Path) -> dict[str, Array]:
    header = read_header(file)
    if odd := [name for name, stored in header.items() if stored.dtype not in _DTYPES]:
        raise BadInput(f"{odd[0]} in {file.name} is stored as {header[odd[0]].dtype}, not as floats.")
    return {name: stored.whole() for name, stored in header.items()}


def to_bfloat16(values: Array) -> Array:
    """Rounded to the nearest, and ties to even."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    rounded: Array = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return rounded


def narrowed(arrays: Iterable[Array]) -> list[Array]:
    """As the bits of bfloat16 if that rounds no value in any of them, or else as float32."""
    wide = [np.ascontiguousarray(values, "<f4") for values in arrays]
    halves = [values.view("<u2") for values in wide]
    return wide if any(pairs[..., ::2].any() for pairs in halves) else [pairs[..., 1::2] for pairs in halves]


def tensor_bytes(tensors: dict[str, Array]) -> bytes:
    """A safetensors file. We lay it out ourselves, so that no library's release can change a frozen hash."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    ordered = sorted(tensors.items())
    header = header_bytes((name, names[values.dtype], values.shape, values.nbytes) for name, values in ordered)
    return b"".join([header, *(values.tobytes() for _, values in ordered)])


def header_bytes(tensors: Iterable[tuple[str, str, Sequence[int], int]]) -> bytes:
    """From each tensor's name, dtype, shape and bytes, in the order in which they follow it."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    at = 0
    for name, dtype, shape, size in tensors:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [at, at + size]}
        at += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
