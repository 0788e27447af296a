"""Patching with TransformerLens. Its `start_at_layer` still runs the earlier blocks, so it would save nothing."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformer_lens import TransformerBridge
from transformer_lens.patching import get_act_patch_attn_head_out_all_pos, get_act_patch_resid_pre

from benchmark.child import Clock, Json
from benchmark.peers.assay import Place, run
from benchmark.peers.common import load, patching_inputs, with_our_kernels


def _bridge(job: Json, model: Any) -> Any:
    bridge = TransformerBridge.boot_transformers(job["model"], hf_model=model, device=job["device"], dtype=model.dtype)
    return with_our_kernels(bridge, job)  # it has made some layers anew


class _Patcher:
    def __init__(self, job: Json) -> None:
        self.model = load(job, "eager")  # the bridge computes attention itself, from eager masks
        self._bridge = _bridge(job, self.model)

    def _run(self, ids: Tensor, hooks: list[tuple[str, Any]], blocks: int) -> Tensor:
        hidden: Tensor = self._bridge.run_with_hooks(ids, fwd_hooks=hooks, stop_at_layer=blocks, use_cache=False)
        return hidden

    def outputs(self, ids: Tensor, blocks: int) -> list[Tensor]:
        found: list[Tensor] = []
        self._run(
            ids, [(f"blocks.{i}.hook_out", lambda value, hook: found.append(value)) for i in range(blocks)], blocks
        )
        return found

    def patched(self, ids: Tensor, block: int, unpatched: Tensor, place: Place, values: Tensor) -> Tensor:
        hook = f"blocks.{block}.hook_out", lambda value, hook: value.index_put_(place, values)
        return self._run(ids, [hook], len(self._bridge.blocks))

    def normed(self, hidden: Tensor) -> Tensor:
        normed: Tensor = self._bridge.ln_final(hidden[None])[0]
        return normed


def assay(job: Json, clock: Clock) -> Json:
    return run(_Patcher(job), job, clock)


@torch.inference_mode()
def patching(job: Json, clock: Clock) -> np.ndarray:
    """Its own patching functions."""
    bridge, (clean, corrupt, words) = _bridge(job, load(job, "eager")), patching_inputs(job)
    clock.loaded()

    def margins(logits: Tensor) -> Tensor:
        answer, foil = logits[:, -1].gather(1, words).float().T
        return answer - foil

    bridge(corrupt)
    function = get_act_patch_attn_head_out_all_pos if job["part"] == "head" else get_act_patch_resid_pre
    with clock.timing():
        _, cache = bridge.run_with_cache(clean)
        found = function(bridge, corrupt, cache, margins, reduce="none").values.numpy()
    return found if job["part"] == "head" else found[1:]  # what enters a block is what left the one before
