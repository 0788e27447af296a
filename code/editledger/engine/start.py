"""Load a base, and prove the fast path against its plain forward pass before trusting it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from editledger.engine import attention
from editledger.engine.core import Engine
from editledger.engine.tree import Tree
from editledger.engine.walk import PlainWalk, Walk
from editledger.models.checkpoint import Checkpoint
from editledger.models.kernels import tune_kernels
from editledger.models.loading import choose_device, load_model
from editledger.models.tokens import Tokens
from editledger.record.files import Json

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""Of a state's length."""


def start_engine(checkpoint: Checkpoint, dtype: str, device: str | None = None) -> Engine:
    engine = Engine(load_model(checkpoint, dtype, choose_device(device)), checkpoint, Tokens(checkpoint))
    with torch.no_grad():  # packed weights that inference mode made could serve no backward pass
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
    """Each block starts from the plain pass's own state, since a deep model can amplify mere rounding."""
    words = engine.tokens.raw(["The old road by the river"])[0][:6]
    tree = Tree(sequences := [words + words[1:4], words + words[:0:-1][:3]])
    plain = PlainWalk(engine, tree)
    paths = [engine.architecture.site(layer, "block") for layer in range(len(engine.blocks))]
    taps, states = plain.capture(paths, plain.nodes)
    plain.current = engine.tensor(np.concatenate(tree.paths))
    with engine.hooked(taps):
        logits = engine.forward(engine.tensor(sequences), engine.tensor(tree.depth[np.stack(tree.paths)]))

    tune_kernels(engine.modules[engine.architecture.blocks], engine.model.get_output_embeddings(), engine.dtype)
    engine.model.config._attn_implementation = attention.NAME
    walk, gaps = Walk(engine, tree), []
    try:
        state = walk.start()
        for layer, path in enumerate(paths):
            state = walk.advance(state, layer + 1, keep=True)
            gaps.append(_gap(state.hidden[0][0], states[path]))
            state = replace(state, hidden=[states[path][None]])
        gaps.append(_gap(engine.logits(states[paths[-1]])[plain.current], logits.flatten(0, 1)))
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        return f"its blocks cannot run as a tree ({type(error).__name__})"
    engine.kv_widths = {layer: stored[:, :, 0].numel() for layer, stored in state.cache.items()}
    return None if max(gaps) <= _TOLERANCE[engine.dtype] else f"a tree's states were off by {max(gaps):.1e}"


def _gap(ours: Tensor, theirs: Tensor) -> float:
    return float(((ours.float() - theirs.float()).norm(dim=1) / theirs.float().norm(dim=1)).mean().nan_to_num(1))
