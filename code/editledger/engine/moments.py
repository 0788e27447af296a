"""Second moments of matrices' inputs over a text, as ROME and MEMIT need them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from editledger.engine.core import HEAD, Engine
from editledger.engine.score import Visit, finite, visits
from editledger.engine.updates import Updates
from editledger.errors import BadInput
from editledger.models.tokens import Ids


def second_moments(
    engine: Engine, updates: Updates, sequences: Sequence[Ids], modules: dict[str, int]
) -> dict[str, Tensor]:
    """For each matrix (given with its layer), the mean of x xᵀ over every position of its input x, under arm 0.

    Each is [in, in] in float32, on the CPU. Only the sums outlast a chunk of tokens, so memory does not grow with
    the text.
    """
    count = sum(map(len, sequences))
    if not count:
        raise BadInput("Second moments need a text with at least one token.")
    sums: dict[str, Tensor] = {}
    for visit in visits(engine, sequences, [range(len(tokens)) for tokens in sequences]):
        _add_visit(sums, visit, updates, modules)
    moments = {path: sums.pop(path).div_(count).float().cpu() for path in modules}
    for moment in moments.values():
        finite(moment.diagonal().numpy())
    return moments


def _add_visit(sums: dict[str, Tensor], visit: Visit, updates: Updates, modules: dict[str, int]) -> None:
    walk = visit.walk
    engine = walk.engine
    # A node stands for every sequence that passes through it. The last place is padding's.
    repeats = np.bincount(visit.nodes[visit.rows], minlength=walk.tree.size + 1).astype(np.float32)
    # A padded batch already runs a shared node once for each of them.
    counts = engine.tensor(np.minimum(repeats, 1) if engine.plain else repeats)

    def add(path: str, x: Tensor, y: Tensor) -> Tensor:
        _accumulate(sums, path, x.flatten(0, -2), counts[walk.current])
        return y

    taps = [(path, partial(add, path)) for path in modules if path != HEAD]
    hidden = walk.finish(walk.start(), [*updates.of_arm(0), *taps], stop=engine.blocks_to_reach(modules))
    if HEAD in modules:
        size = engine.chunk_tokens
        for states, own in zip(hidden.split(size), engine.tensor(repeats[:-1]).split(size), strict=True):
            _accumulate(sums, HEAD, engine.head_input(states), own)


def _accumulate(sums: dict[str, Tensor], path: str, x: Tensor, counts: Tensor) -> None:
    rows = x.float() * counts.sqrt()[:, None]
    product = rows.T @ rows
    if not product.is_cuda:  # Apple's MPS has no float64
        product = product.cpu()
    if path not in sums:
        sums[path] = torch.zeros_like(product, dtype=torch.float64)
    sums[path] += product
