"""Steering vectors in files. `direction.N` of a GGUF control vector is added to the output of block N."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from editledger.adapters.gguf import file_bytes, gguf_module
from editledger.errors import BadInput, some
from editledger.models.checkpoint import Checkpoint
from editledger.models.stored import Array, read_tensors


def read_vectors(file: Path, layers: Sequence[int] | None, checkpoint: Checkpoint) -> dict[int, Array]:
    """By layer: those of `layers`, or else all that the file has."""
    tensors = _gguf_tensors(file) if file.suffix.lower() == ".gguf" else read_tensors(file)
    numbers = [re.findall(r"\d+", name) for name in tensors]
    only = np.squeeze(next(iter(tensors.values()))) if len(tensors) == 1 else None
    if only is not None and only.ndim == 2 and len(only) == checkpoint.layers:
        vectors = dict(enumerate(only))
    elif only is not None and only.ndim == 1 and not numbers[0]:
        if not layers:
            raise BadInput(f"{file.name} holds one vector, and does not say where it is added. Give `layers`.")
        vectors = dict.fromkeys(layers, only)
    else:
        named = zip(numbers, tensors.values(), strict=True)
        vectors = {int(own[0]): np.squeeze(values) for own, values in named if len(own) == 1}
        if not vectors or len(vectors) < len(tensors):
            raise BadInput(
                f"{file.name} must hold one vector, or a matrix with a row for each of the {checkpoint.layers} layers, "
                "or vectors that each have their layer in their name, as direction.12 does."
            )
    absent = [str(layer) for layer in layers or () if layer not in vectors]
    if absent:
        raise BadInput(f"{file.name} has no vector for layer {some(absent)}. Change `layers`.")
    chosen = {layer: vectors[layer] for layer in sorted(layers or vectors) if vectors[layer].any()}
    if not chosen:
        raise BadInput(f"The vectors in {file.name} are zero.")
    return chosen


def _gguf_tensors(file: Path) -> dict[str, Array]:
    try:
        tensors = gguf_module().GGUFReader(file).tensors
    except (ValueError, IndexError) as error:
        raise BadInput(f"{file.name} is not a whole GGUF file ({error}). Fetch it again.") from None
    if any(not tensor.name.startswith("direction.") or tensor.data.dtype != np.float32 for tensor in tensors):
        raise BadInput(f"{file.name} is no control vector, which holds only float32 tensors named direction.N.")
    return {tensor.name: np.array(tensor.data) for tensor in tensors}


def control_vector_bytes(vectors: Mapping[int, Array], checkpoint: Checkpoint) -> bytes:
    if 0 in vectors:
        raise BadInput("llama.cpp cannot add a control vector at layer 0. Export this edit as an adapter.")
    writer = gguf_module().GGUFWriter(None, "controlvector")
    architecture = checkpoint.architecture
    writer.add_string("controlvector.model_hint", architecture.family.gguf or architecture.model_type)
    writer.add_uint32("controlvector.layer_count", len(vectors))
    for layer, vector in sorted(vectors.items()):
        writer.add_tensor(f"direction.{layer}", np.ascontiguousarray(vector, np.float32))
    return file_bytes(writer)
