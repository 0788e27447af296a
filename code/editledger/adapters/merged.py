"""A base with an update added to its weights, as a model that stock transformers loads.

It is written a band of rows at a time, so memory does not grow with the model.
"""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from editledger.adapters.factors import Adapter, Factors
from editledger.adapters.whole_models import WholeModel
from editledger.errors import BadInput
from editledger.models.architectures import HEAD, is_experts
from editledger.models.checkpoint import INDEX, SETTINGS, Checkpoint
from editledger.models.matrices import NF4_STATE, Matrix, open_matrix
from editledger.models.stored import Array, Stored, header_bytes, to_bfloat16
from editledger.record.files import Json, json_bytes

ENOUGH = 0.99
"""The share of the update that must survive the rounding, or the edited matrices are written in float32."""
_BAND_BYTES = 1 << 25
_SHARD_BYTES = 1 << 32
_PARTS = ("text_config", "vision_config", "audio_config")
_CODES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}


@dataclass(frozen=True)
class Merged:
    """What rounding left of the update: 1 - |error|² / |update|², or 0 if the error is the larger."""

    dtype: str
    """In which the model is to be loaded."""
    survives: float
    survives_in_bfloat16: float


@dataclass(frozen=True)
class _Tensor:
    name: str
    dtype: str
    shape: Sequence[int]
    size: int
    pieces: Callable[[], Iterator[bytes]]


def write_merged(checkpoint: Checkpoint, adapter: Adapter, dtype: str, folder: Path) -> Merged:
    """`dtype` is the one in which the edit was measured."""
    experts = next(filter(is_experts, adapter), None)
    if experts:
        raise BadInput(f"An update to experts, such as {experts}, cannot be merged. Export the adapter.")
    survival = _survival(checkpoint, adapter)
    edited_dtype = dtype if survival[dtype] >= ENOUGH else "float32"
    tensors = {name: _unchanged(checkpoint, name, dtype) for name in _weight_names(checkpoint)}
    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    for path, factors in adapter.items():
        name = checkpoint.block_weights[path] if path != HEAD else checkpoint.head_name or "lm_head.weight"
        transposed = checkpoint.architecture.transposed and path != HEAD
        tensors[name] = _rewritten(name, checkpoint.matrix(path), factors, edited_dtype, transposed)
    settings: Json = {"dtype": edited_dtype}
    if HEAD in adapter:  # the embeddings keep their own weights
        settings["tie_word_embeddings"] = False

    _write_model(list(tensors.values()), checkpoint, _with_settings(config, settings), folder)
    return Merged(edited_dtype, survival[edited_dtype], survival["bfloat16"])


def write_whole(model: WholeModel, dtype: str, folder: Path) -> None:
    """With the weights that were measured, and the base's tokenizer, which every arm was run with."""
    tuned = model.vector.tuned
    tensors = {name: _unchanged(tuned, name, dtype) for name in tuned.tensors}
    for name in model.rewritten:
        shape = tuned.tensors[name].shape
        tensors[name] = _Tensor(name, _CODES[dtype], shape, _size(shape, dtype), partial(_computed, model, name, dtype))
    _write_model(list(tensors.values()), model.vector.base, _with_settings(tuned.config, {"dtype": dtype}), folder)


def whole_survival(model: WholeModel, dtype: str) -> float:
    """As for an adapter, against a base that is rounded too."""
    error = 0.0
    for name in model.vector.changed:
        before, change = np.atleast_1d(model.vector.before(name), model.change(name))
        kept = np.subtract(_rounded(before + change, dtype), _rounded(before, dtype), dtype=np.float32)
        error += float(np.linalg.norm(kept - change)) ** 2
    return max(0.0, 1 - error / model.norm**2) if model.norm else 1.0


def _computed(model: WholeModel, name: str, dtype: str) -> Iterator[bytes]:
    yield _as_stored(model.weight(name), dtype).tobytes()


def _size(shape: Sequence[int], dtype: str) -> int:
    return math.prod(shape) * (4 if dtype == "float32" else 2)


def _write_model(tensors: list[_Tensor], base: Checkpoint, config: Json, folder: Path) -> None:
    _write_shards(tensors, folder)
    for name in SETTINGS:
        if (base.folder / name).is_file():
            shutil.copyfile(base.folder / name, folder / name)
    (folder / "config.json").write_bytes(json_bytes(config))


def _with_settings(config: Json, settings: Json) -> Json:
    """In each part of a multimodal model too."""
    parts = {key: _with_settings(own, settings) for key, own in config.items() if key in _PARTS and own}
    return {key: value for key, value in config.items() if key != "torch_dtype"} | parts | settings


def _weight_names(checkpoint: Checkpoint) -> list[str]:
    """Without the scales and codes of quantised matrices."""
    quantised = {name.removesuffix(f".{NF4_STATE}") for name in checkpoint.tensors if name.endswith(NF4_STATE)}
    return [name for name in checkpoint.tensors if f"{name.partition('.weight.')[0]}.weight" not in quantised]


def _unchanged(checkpoint: Checkpoint, name: str, dtype: str) -> _Tensor:
    if f"{name}.{NF4_STATE}" in checkpoint.tensors:
        matrix = open_matrix(name, checkpoint.tensors, False)
        return _rewritten(name, matrix, None, dtype, checkpoint.architecture.transposed)
    stored = checkpoint.tensors[name]
    return _Tensor(name, stored.dtype, stored.shape, stored.end - stored.start, partial(_copied, stored))


def _copied(stored: Stored) -> Iterator[bytes]:
    with stored.file.open("rb") as file:
        file.seek(stored.start)
        for at in range(stored.start, stored.end, _BAND_BYTES):
            yield file.read(min(_BAND_BYTES, stored.end - at))


def _bands(matrix: Matrix) -> Iterator[tuple[slice, Array]]:
    height, width = matrix.shape
    step = max(1, _BAND_BYTES // (4 * width))
    for first in range(0, height, step):
        last = min(first + step, height)
        yield slice(first, last), matrix.rows(first, last)


def _rewritten(name: str, matrix: Matrix, factors: Factors | None, dtype: str, transposed: bool) -> _Tensor:
    def bands() -> Iterator[Array]:
        for rows, weights in _bands(matrix):
            yield weights + _update(factors, rows) if factors else weights

    def pieces() -> Iterator[bytes]:
        for values in [np.vstack(list(bands())).T] if transposed else bands():
            yield _as_stored(values, dtype).tobytes()

    shape = matrix.shape[::-1] if transposed else matrix.shape
    return _Tensor(name, _CODES[dtype], shape, _size(shape, dtype), pieces)


def _update(factors: Factors, rows: slice) -> Array:
    update: Array = factors.b[rows].astype(np.float32) @ factors.a.astype(np.float32)
    return update


def _rounded(values: Array, dtype: str) -> Array:
    return to_bfloat16(values) if dtype == "bfloat16" else values.astype(dtype, copy=False)


def _as_stored(values: Array, dtype: str) -> Array:
    rounded = _rounded(values, dtype)
    return (rounded.view(np.uint32) >> 16).astype("<u2") if dtype == "bfloat16" else rounded


def _survival(checkpoint: Checkpoint, adapter: Adapter) -> dict[str, float]:
    errors = dict.fromkeys(_CODES, 0.0)
    for path, factors in adapter.items():
        for rows, weights in _bands(checkpoint.matrix(path)):
            update = _update(factors, rows)
            for dtype in errors:
                kept = _rounded(weights + update, dtype).astype(np.float32, copy=False) - weights
                errors[dtype] += float(np.linalg.norm(kept - update)) ** 2
    whole = math.fsum(factors.norm**2 for factors in adapter.values())
    return {dtype: max(0.0, 1 - error / whole) if whole else 1.0 for dtype, error in errors.items()}


def _write_shards(tensors: list[_Tensor], folder: Path) -> None:
    shards: list[list[_Tensor]] = [[]]
    for tensor in tensors:
        if shards[-1] and sum(own.size for own in shards[-1]) + tensor.size > _SHARD_BYTES:
            shards.append([])
        shards[-1].append(tensor)
    if len(shards) == 1:
        _write_shard(shards[0], folder / "model.safetensors")
        return
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_shard(shard, folder / name)
        files |= {tensor.name: name for tensor in shard}
    index = {"metadata": {"total_size": sum(tensor.size for tensor in tensors)}, "weight_map": files}
    (folder / INDEX).write_bytes(json_bytes(index))


def _write_shard(tensors: list[_Tensor], path: Path) -> None:
    """safetensors' own writer needs every tensor in memory at once."""
    tensors = sorted(tensors, key=lambda tensor: -tensor.size // max(1, math.prod(tensor.shape)))  # keeps them aligned
    with path.open("wb") as file:
        file.write(header_bytes((tensor.name, tensor.dtype, tensor.shape, tensor.size) for tensor in tensors))
        for tensor in tensors:
            file.writelines(tensor.pieces())
