"""Placebos: edits with the real one's matrices, rank and structure, and no hypothesis behind them.

Like the build, this is exact. What needed the model comes in as `shapes`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from editledger.adapters.build import Arms, on_bases
from editledger.adapters.controls import permuted
from editledger.adapters.directions import Direction, Directions, Solution
from editledger.adapters.factors import Adapter, Factors, one_rank
from editledger.models import exact
from editledger.models.checkpoint import Checkpoint
from editledger.models.stored import Array, in_parallel
from editledger.record.files import sha256
from editledger.schema.dose import Dose

Shapes = dict[str, Array]
"""By the first matrix of each sharing group, a few random mixes of its real, centred writes, as bytes around 128."""

_LEAST_MIXES = 24
_MIXES_PER_RANK = 3
_DRAWS_PER_ORDER = 20


@dataclass(frozen=True)
class Draw:
    """All that a recipe may make its own placebos from."""

    solution: Solution
    edit: Adapter
    shapes: Shapes
    checkpoint: Checkpoint
    seed: str
    """From the ledger."""
    arms: Sequence[str]


def lot(*names: str) -> int:
    return int(sha256(" ".join(names).encode()), 16)


def sharing_groups(directions: Directions) -> list[list[str]]:
    """Matrices that have the same basis in the edit have the same basis in a placebo."""
    groups: dict[bytes, list[str]] = {}
    for path in sorted(directions):
        groups.setdefault(directions[path].basis.tobytes(), []).append(path)
    return list(groups.values())


def shapes_of(writes: Mapping[str, Array], directions: Directions, seed: str) -> Shapes:
    """From each matrix's writes at the same positions. One mix serves all matrices, as one contrast does in an edit."""
    rank = max(len(direction.weights) for direction in directions.values())
    totals = {group[0]: np.asarray(sum(writes[path] for path in group)) for group in sharing_groups(directions)}
    return {path: mixes_of(total, rank, seed) for path, total in totals.items()}


def mixes_of(rows: Array, rank: int, seed: str) -> Array:
    """Enough random mixes of the centred rows to draw bases of this rank from, as bytes around 128."""
    weights = exact.draw_normal(f"{seed} mixes", max(_LEAST_MIXES, _MIXES_PER_RANK * rank), len(rows))
    weights -= weights.mean(1, keepdims=True)  # which centres the rows
    mixes: Array = weights @ rows
    return np.asarray(np.rint(128 + 127 * mixes / (np.abs(mixes).max() or 1)), np.uint8)


def drawn(
    directions: Directions, shapes: Shapes, dose: Dose, checkpoint: Checkpoint, seed: str, arms: Sequence[str]
) -> Arms:
    """Placebos of a fitted edit, not yet sized."""
    bases: dict[str, list[Array]] = {}
    for group in sharing_groups(directions):
        members = [directions[path] for path in group]
        bases |= dict.fromkeys(group, _bases(members, shapes[group[0]], [f"{seed} {arm}" for arm in arms]))
    return on_each(directions, bases, dose, checkpoint, arms)


def on_each(
    directions: Directions,
    bases: Mapping[str, Sequence[Array]],
    dose: Dose,
    checkpoint: Checkpoint,
    arms: Sequence[str],
) -> Arms:
    """The edit, with each arm's own basis in each matrix."""
    paths = [path for path in checkpoint.block_weights if path in directions]
    factors = in_parallel(lambda path: on_bases(path, directions[path], bases[path], dose, checkpoint), paths)
    return {arm: {path: own[k] for path, own in zip(paths, factors, strict=True)} for k, arm in enumerate(arms)}


def _bases(members: Sequence[Direction], shape: Array, seeds: Sequence[str]) -> list[Array]:
    rank, width = members[0].basis.shape
    guards = {member.guard.tobytes(): member.guard for member in members if member.guard is not None}
    return mixed_bases(rank, np.concatenate([np.empty((0, width)), *guards.values()]), shape, seeds)


def mixed_bases(rank: int, guarded: Array, shape: Array, seeds: Sequence[str]) -> list[Array]:
    """Orthonormal mixes, clear of the edit's guard but not of its basis: chance may point that way too."""
    width = shape.shape[1]
    guard = exact.extend_basis(np.empty((0, width)), guarded)
    columns = np.ascontiguousarray(shape.T - 128.0)
    bases = []
    for seed in seeds:
        basis = exact.extend_basis(guard, exact.inner(exact.draw_normal(seed, rank, len(shape)), columns))
        if len(basis) < rank:  # the writes span too little
            spare = exact.draw_normal(f"{seed} spare", rank - len(basis), width)
            basis = np.concatenate([basis, exact.extend_basis(np.concatenate([guard, basis]), spare)])
        bases.append(basis)
    return bases


def shuffled(edit: Adapter, seed: str, arms: Sequence[str]) -> Arms:
    """Placebos of a given update, whose making is unknown: its output rows, permuted."""
    return {arm: {path: permuted(factors, lot(seed, arm, path)) for path, factors in edit.items()} for arm in arms}


def reassignments(targets: Array, seed: str, count: int) -> list[Array]:
    """Up to `count` different orders in which no item keeps its place, and most get another target than their own."""
    found: dict[bytes, Array] = {}
    for attempt in range(_DRAWS_PER_ORDER * count):
        ring, _ = exact.draw_signed_permutation(lot(seed, str(attempt)), len(targets))
        order = np.empty_like(ring)
        order[ring] = np.roll(ring, 1)
        if 2 * np.count_nonzero(targets[order] == targets) < len(targets):
            found.setdefault(order.tobytes(), order)
    return list(found.values())[:count]


def sized(placebo: Adapter, like: Adapter, scale: float) -> Adapter:
    """Each matrix gets the norm that `like` has there, times one scale."""

    def one(path: str) -> Factors:
        return placebo[path].rounded_to(scale * like[path].norm)

    return one_rank({path: one(path) for path in placebo})
