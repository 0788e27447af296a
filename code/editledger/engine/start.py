"""Load a base, and prove the fast path against its plain forward pass before trusting it."""

import torch

from editledger.engine import attention
from editledger.engine.core import Engine
from editledger.engine.tree import Tree
from editledger.engine.walk import Walk
from editledger.models.checkpoint import Checkpoint
from editledger.models.loading import choose_device, load_model, tune_kernels
from editledger.models.tokens import Tokens
from editledger.record.files import Json

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 0.2}
"""Of the logits' spread."""


def start_engine(checkpoint: Checkpoint, dtype: str, device: str | None = None) -> Engine:
    engine = Engine(load_model(checkpoint, dtype, choose_device(device)), checkpoint, Tokens(checkpoint))
    with torch.inference_mode():
        engine.plain = _obstacle(engine) or _disagreement(engine)
    if engine.plain:
        engine.model.config._attn_implementation = "eager"
    return engine


def describe(engine: Engine) -> Json:
    name = torch.cuda.get_device_name(engine.device) if engine.device.type == "cuda" else engine.device.type
    path = f"plain batches, since {engine.plain}" if engine.plain else "token tree"
    return {"device": name, "dtype": str(engine.dtype).removeprefix("torch."), "engine": path}


def _obstacle(engine: Engine) -> str | None:
    """What a short comparison could not reveal."""
    if odd := set(engine.layer_types) - {"full_attention", "sliding_attention"}:
        return f"it has {min(odd)} layers"
    if any(f"'{kind}'" in str(getattr(engine.config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its rotary positions depend on the length of the batch"
    return None


def _disagreement(engine: Engine) -> str | None:
    words = engine.tokens.raw(["The old road by the river"])[0][:6]
    sequences = [words + words[1:4], words + words[:0:-1][:3]]
    tokens = engine.tensor(sequences)
    plain = engine.forward(tokens, torch.arange(tokens.shape[1], device=engine.device).expand(2, -1)).float()

    tune_kernels(engine.modules[engine.architecture.blocks], engine.model.get_output_embeddings())
    engine.model.config._attn_implementation = attention.NAME
    walk = Walk(engine, tree := Tree(sequences))
    try:
        state = walk.advance(walk.start(), len(engine.blocks), keep=True)
        logits = engine.logits(torch.cat(state.hidden, 1)[0])
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        return f"its blocks cannot run as a tree ({type(error).__name__})"
    engine.kv_widths = {layer: stored[:, :, 0].numel() for layer, stored in state.cache.items()}
    gap = torch.stack([logits[path] for path in tree.paths]).log_softmax(-1) - plain.log_softmax(-1)
    relative = float(gap.square().mean().sqrt() / plain.std(-1).mean())
    return None if relative <= _TOLERANCE[engine.dtype] else f"a tree's logits were off by {relative:.1e}"
