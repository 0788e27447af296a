"""Patching with nnsight, around the bare decoder so that no pass runs the LM head."""

from operator import attrgetter

import nnsight
import numpy as np
import torch
from torch import Tensor

from benchmark.child import Clock, Json
from benchmark.peers.assay import Place, run
from benchmark.peers.common import load, patching_inputs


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


class _Sweeper:
    """All of a layer's patches in few passes, which skip the earlier blocks and project on two words only."""

    _TOKENS = 2048

    def __init__(self, job: Json) -> None:
        model = load(job)
        path, _, blocks = job["blocks"].rpartition(".")
        decoder = model.get_submodule(path)
        self._traced = nnsight.NNsight(decoder)
        self._blocks = list(getattr(self._traced, blocks))
        self._writers = [attrgetter(job["writer"])(block) for block in self._blocks]
        self._heads, self._unembedding = model.config.num_attention_heads, model.get_output_embeddings().weight

    def _states(self, ids: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Each layer's heads and output, and the last token's normed state."""
        heads: list[Tensor] = []
        outputs: list[Tensor] = []
        with self._traced.trace(input_ids=ids, use_cache=False):
            for writer, block in zip(self._writers, self._blocks, strict=True):
                heads.append(writer.input.unflatten(-1, (self._heads, -1)))
                outputs.append(block.output)
            last = self._traced.output.last_hidden_state[:, -1].save()
        return heads, outputs, last

    def sweep(self, part: str, clean: Tensor, corrupt: Tensor, words: Tensor, layers: slice) -> np.ndarray:
        (heads, outputs, _), (_, resumed, unpatched) = self._states(clean), self._states(corrupt)
        directions = (self._unembedding[words[:, 0]] - self._unembedding[words[:, 1]]).float()
        count, length = clean.shape
        columns = self._heads if part == "head" else length
        margins = (unpatched * directions).sum(1).repeat(len(self._blocks), columns, 1)
        first = 0 if part == "head" else int((clean != corrupt).any(0).nonzero()[0])  # an earlier patch is none
        cells = torch.cartesian_prod(torch.arange(first, columns), torch.arange(count))
        for layer in range(len(self._blocks))[layers]:
            for column, item in (batch.T for batch in cells.split(max(1, self._TOKENS // length))):
                rows, skipped = torch.arange(len(item)), layer + (part == "block")
                entering = resumed[skipped - 1][item]
                if part == "block":
                    entering[rows, column] = outputs[layer][item, column]
                with self._traced.trace(input_ids=corrupt[item], use_cache=False):
                    for earlier in self._blocks[:skipped]:
                        earlier.skip(entering)
                    if part == "head":
                        by_head = self._writers[layer].input.unflatten(-1, (self._heads, -1))
                        by_head[rows, :, column] = heads[layer][item, :, column]
                    last = self._traced.output.last_hidden_state[:, -1].save()
                margins[layer, column, item] = (last * directions[item]).sum(1)
        return margins.numpy()


@torch.inference_mode()
def patching(job: Json, clock: Clock) -> np.ndarray:
    sweeper, inputs = _Sweeper(job), patching_inputs(job)
    clock.loaded()
    sweeper.sweep(job["part"], *inputs, slice(-1, None))
    with clock.timing():
        return sweeper.sweep(job["part"], *inputs, slice(None))
