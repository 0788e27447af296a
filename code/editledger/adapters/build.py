"""The build: one pure function of directions, dose and the base's stored bytes."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from editledger.adapters import controls
from editledger.adapters.directions import Direction, Directions
from editledger.adapters.factors import Adapter, Factors, one_rank, scaled
from editledger.errors import BadInput
from editledger.models.checkpoint import Checkpoint
from editledger.models.stored import Array, in_parallel, to_bfloat16
from editledger.schema.arms import arms_of
from editledger.schema.dose import Dose

Arms = dict[str, Adapter]
"""edit, control1, control2, ..."""


def build(directions: Directions, dose: Dose, checkpoint: Checkpoint) -> Arms:
    paths = [path for path in checkpoint.block_weights if path in directions]
    for path, direction in directions.items():
        direction.validate(path, checkpoint.matrix(path).shape)

    def unsized(path: str) -> list[Factors]:
        direction = directions[path]
        seeds = controls.seeds(path, dose.control_seed, dose.controls, checkpoint)
        bases = [direction.basis.astype(np.float64), *controls.random_bases(path, direction, seeds)]
        return on_bases(path, direction, bases, dose, checkpoint)

    arms = dict(zip(paths, in_parallel(unsized, paths), strict=True))
    norms = {
        path: arms[path][0].norm if (share := directions[path].share) is None else share * checkpoint.norm(path)
        for path in paths
    }
    scale = _scale(norms, dose, checkpoint)

    def sized(path: str) -> list[Factors]:
        edit, *others = arms.pop(path)
        wanted = scale * norms[path]
        edit = edit.rounded_to(wanted) if dose.rounded else _in_float32(edit, wanted)
        return [edit, *(control.rounded_to(edit.norm) for control in others)]

    return _by_arm(dict(zip(paths, in_parallel(sized, paths), strict=True)), dose)


def on_bases(
    path: str, direction: Direction, bases: Sequence[Array], dose: Dose, checkpoint: Checkpoint
) -> list[Factors]:
    """The direction's update with each of these as its basis, before it is given a size."""
    if direction.keys is None:  # one reading of W serves every arm
        keys = np.split(checkpoint.matrix(path).project(np.concatenate(bases)), len(bases))
    else:
        keys = [direction.keys] * len(bases)
    weights = direction.weights.astype(np.float64) * math.copysign(1, dose.gain)
    keys = [to_bfloat16(own) if dose.rounded else own.astype(np.float32) for own in keys]
    return [Factors(own, basis.T * weights) for own, basis in zip(keys, bases, strict=True)]


def _in_float32(factors: Factors, norm: float) -> Factors:
    return Factors(factors.a, (factors.b * (norm / (factors.norm or 1))).astype(np.float32))


def build_imported(adapter: Adapter, dose: Dose, checkpoint: Checkpoint) -> Arms:
    scale = _scale({path: factors.norm for path, factors in adapter.items()}, dose, checkpoint)
    matrices = {}
    for path, edit in scaled(adapter, math.copysign(scale, dose.gain)).items():
        seeds = controls.seeds(path, dose.control_seed, dose.controls, checkpoint)
        matrices[path] = [edit, *(controls.permuted(edit, seed) for seed in seeds)]
    return _by_arm(matrices, dose)


def _scale(norms: dict[str, float], dose: Dose, checkpoint: Checkpoint) -> float:
    return scale_to(
        dose,
        lambda: math.sqrt(math.fsum(norm * norm for norm in norms.values())) / checkpoint.network_norm,
        lambda: max(norm / checkpoint.norm(path) for path, norm in norms.items()),
    )


def scale_to(dose: Dose, size: Callable[[], float], largest: Callable[[], float]) -> float:
    """The one factor that brings an update to the dose."""
    if dose.size is not None:
        wanted, now = dose.size, size()
    elif dose.largest is not None:
        wanted, now = dose.largest, largest()
    else:
        return abs(dose.gain)
    if not wanted or not dose.gain:
        return 0.0
    if not now:
        raise BadInput("The recipe's update is zero, so no scaling can give it a size.")
    return wanted / now


def _by_arm(matrices: dict[str, list[Factors]], dose: Dose) -> Arms:
    names = arms_of(0, dose.controls)
    return {name: one_rank({path: arms[k] for path, arms in matrices.items()}) for k, name in enumerate(names)}
