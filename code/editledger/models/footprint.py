"""How much memory a run needs, estimated from a checkpoint's shapes without torch."""

import math

from editledger.models.architectures import is_experts
from editledger.models.checkpoint import Checkpoint
from editledger.models.matrices import NF4_STATE
from editledger.models.stored import FLOATS

_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_CHUNK = 4096
"""The most tokens that pass through a block together."""
_STATES = 4
"""Copies of a prompt's hidden states: embeddings, the shared blocks' output, and an arm's own before and after."""
_LOGITS = 1 << 27
"""The most that are held together."""


def weight_bytes(checkpoint: Checkpoint, dtype: str) -> int:
    """Once loaded. NF4 matrices stay as they are stored."""
    total = 0
    for name, stored in checkpoint.tensors.items():
        packed = ".weight." in name or f"{name}.{NF4_STATE}" in checkpoint.tensors
        if stored.dtype in FLOATS and not packed:
            total += math.prod(stored.shape) * _BYTES[dtype]
        else:
            total += stored.end - stored.start
    return total


def nf4_bytes(checkpoint: Checkpoint, dtype: str) -> int:
    """The same for an unquantised base under quantize = "nf4": half a byte a weight, and a float32 for each 64."""
    linear = sum(math.prod(checkpoint.matrix(path).shape) for path in checkpoint.block_weights if not is_experts(path))
    return weight_bytes(checkpoint, dtype) - linear * _BYTES[dtype] + linear * 9 // 16


def peak_bytes(checkpoint: Checkpoint, dtype: str, arms: int, longest: int, *, nf4: bool = False) -> int:
    """The weights, and what one sequence of `longest` tokens needs under every arm.

    A run batches more sequences only into memory that is free. `nf4` says that the base is yet to be quantised.
    """
    size, config = _BYTES[dtype], checkpoint.text_config
    vocabulary, hidden = checkpoint.matrix("lm_head").shape
    widths = [_cached_values(checkpoint, layer, hidden) for layer in range(checkpoint.layers)]
    kinds = config.get("layer_types") or ["full_attention"] * checkpoint.layers
    window = min(longest, config.get("sliding_window") or longest)
    own = checkpoint.layers - (config.get("num_kv_shared_layers") or 0)
    cache = sum(
        width * (window if kind == "sliding_attention" else longest)
        for width, kind in zip(widths[:own], kinds, strict=False)
    )
    prefill = longest * (_STATES * hidden + 2 * max(widths))
    widest = max(max(checkpoint.matrix(path).shape) for path in checkpoint.block_weights if not is_experts(path))
    chunk = min(longest, _CHUNK) * widest * (3 * size + 4)  # an MLP's three activations, and an update's in float32
    logits = 2 * 4 * min(longest * vocabulary, _LOGITS)
    weights = nf4_bytes(checkpoint, dtype) if nf4 and not checkpoint.quantised else weight_bytes(checkpoint, dtype)
    return weights + size * (arms * cache + prefill) + max(chunk, logits)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.3g} GB"


def _cached_values(checkpoint: Checkpoint, layer: int, hidden: int) -> int:
    """The keys and values that one token adds to a layer."""
    keys = f"{checkpoint.architecture.blocks}.{layer}.self_attn.k_proj"
    return 2 * (checkpoint.matrix(keys).shape[0] if keys in checkpoint.block_weights else hidden)
