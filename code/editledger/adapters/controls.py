"""Matched controls: the edit with its direction replaced by chance."""

import numpy as np

from editledger.adapters.directions import Direction
from editledger.adapters.factors import Factors
from editledger.errors import BadInput
from editledger.models import exact
from editledger.models.architectures import in_block
from editledger.models.checkpoint import Checkpoint
from editledger.models.stored import Array


def seeds(path: str, first: int, count: int, checkpoint: Checkpoint) -> list[int]:
    """Module 0 is the attention writer and 1 the MLP's; the others follow by name."""
    layer, part = in_block(path) or (checkpoint.layers, path)
    writers = [checkpoint.architecture.attn, checkpoint.architecture.mlp]
    others = {place[1] for other in checkpoint.block_weights if (place := in_block(other))} - set(writers)
    module = [*writers, *sorted(others), "lm_head"].index(part)
    return [first + 100 * layer + module + 1_000_000 * k for k in range(count)]


def random_bases(path: str, direction: Direction, seeds: list[int]) -> list[Array]:
    """For each seed an orthonormal basis of the edit's rank, orthogonal to the edit's basis and guard."""
    rank, width = direction.basis.shape
    avoided = exact.extend_basis(np.empty((0, width)), direction.avoided)
    bases = [exact.extend_basis(avoided, exact.draw_normal(seed, rank, width)) for seed in seeds]
    if any(len(basis) < rank for basis in bases):
        raise BadInput(
            f"{path} writes {width} dimensions, and the edit and its guard take {len(avoided)}: "
            f"no room is left for an orthogonal control of rank {rank}. Lower the rank or the guard."
        )
    return bases


def permuted(factors: Factors, seed: int) -> Factors:
    """Output rows shuffled and flipped, which keeps norm and spectrum at any rank."""
    order, signs = exact.draw_signed_permutation(seed, len(factors.b))
    rows = factors.b[order]
    return Factors(factors.a, np.where(signs[:, None] < 0, -rows, rows))
