"""Patching with TransformerLens. Its `start_at_layer` still runs the earlier blocks, so it would save nothing."""

from typing import Any

from torch import Tensor
from transformer_lens import TransformerBridge

from benchmark.child import Clock, Json
from benchmark.peers.assay import Place, run
from benchmark.peers.common import load


class _Patcher:
    def __init__(self, job: Json) -> None:
        self.model = load(job, "eager")  # the bridge computes attention itself, from eager masks
        self._bridge = TransformerBridge.boot_transformers(
            job["model"], hf_model=self.model, device=job["device"], dtype=self.model.dtype
        )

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
