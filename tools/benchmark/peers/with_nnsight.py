"""Patching with nnsight, around the bare decoder so that no pass runs the LM head."""

import nnsight
from torch import Tensor

from benchmark.child import Clock, Json
from benchmark.peers.assay import Place, run
from benchmark.peers.common import load


class _Patcher:
    def __init__(self, job: Json) -> None:
        self.model, self._skip = load(job), job["skip"]
        path, _, blocks = job["blocks"].rpartition(".")
        decoder = self.model.get_submodule(path)
        self._norm = decoder.ln_f if hasattr(decoder, "ln_f") else decoder.norm
        self._traced = nnsight.NNsight(decoder)
        self._blocks = list(getattr(self._traced, blocks))

    def outputs(self, ids: Tensor, blocks: int) -> list[Tensor]:
        found: list[Tensor] = []
        with self._traced.trace(input_ids=ids, use_cache=False) as tracer:
            for block in self._blocks[:blocks]:
                found.append(block.output)
            tracer.stop()
        return found

    def patched(self, ids: Tensor, block: int, unpatched: Tensor, place: Place, values: Tensor) -> Tensor:
        with self._traced.trace(input_ids=ids, use_cache=False) as tracer:
            if self._skip:
                resumed = unpatched.index_put(place, values)
                for earlier in self._blocks[: block + 1]:
                    earlier.skip(resumed)
            else:
                self._blocks[block].output[place] = values
            last: Tensor = self._blocks[-1].output.save()
            tracer.stop()
        return last

    def normed(self, hidden: Tensor) -> Tensor:
        normed: Tensor = self._norm(hidden)
        return normed


def assay(job: Json, clock: Clock) -> Json:
    return run(_Patcher(job), job, clock)
