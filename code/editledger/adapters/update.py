"""What an arm adds to the base: a low-rank adapter or a whole model's difference, and what can be asked of either."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import numpy as np

from editledger.adapters import factors
from editledger.adapters.factors import Adapter, Factors
from editledger.adapters.whole_models import WholeModel
from editledger.errors import BadInput
from editledger.models import exact
from editledger.models.architectures import is_experts
from editledger.models.stored import Array

Update = Adapter | WholeModel
_SKETCH = 64


def low_rank(update: Update) -> Adapter:
    if isinstance(update, WholeModel):
        raise BadInput(
            f"The checkpoint {update.vector.name} is a whole model, and this takes an adapter. Run it locally or on a "
            "cluster, or write its arms with `export --merged` and `import` their outcomes."
        )
    return update


def all_low_rank(updates: Mapping[str, Update]) -> dict[str, Adapter]:
    return {arm: low_rank(update) for arm, update in updates.items()}


def no_change_like(update: Update) -> Adapter:
    """A reference's, which takes the same route as the update."""
    return {} if isinstance(update, WholeModel) else factors.zeros_like(update)


def on_top(champion: Adapter, update: Update) -> Update:
    if isinstance(update, WholeModel) and not champion:
        return update
    return factors.stack([champion, low_rank(update)])


def scaled(update: Update, gain: float) -> Update:
    if isinstance(update, WholeModel):
        return replace(update, gain=update.gain * gain)
    return factors.scaled(update, gain)


def norm(update: Update) -> float:
    return update.norm if isinstance(update, WholeModel) else factors.norm(update)


def cosine(x: Update, y: Update) -> float:
    lengths = norm(x) * norm(y)
    if not lengths:
        return 0.0
    if not (isinstance(x, WholeModel) or isinstance(y, WholeModel)):
        return math.fsum(x[path].dot(y[path]) for path in x.keys() & y.keys()) / lengths
    ours, theirs = _dense(x), _dense(y)
    products = (np.multiply(ours[path](), theirs[path]()).sum(dtype=float) for path in ours.keys() & theirs.keys())
    return math.fsum(products) / lengths


def sketch(update: Update) -> list[int]:
    """64 random projections, whose cosine tells which earlier edits are worth reading for an exact one."""
    total = np.zeros(_SKETCH)
    for path, part in (_dense(update) if isinstance(update, WholeModel) else update).items():
        if isinstance(part, Factors):
            left = _probes("out", len(part.b)) @ part.b.astype(np.float32)
            right = _probes("in", part.a.shape[1]) @ part.a.astype(np.float32).T
        else:
            change = part()
            left, right = _probes("out", len(change)) @ change, _probes("in", change.shape[1])
        total += np.sign(exact.draw_normal(path, 1, _SKETCH)[0]) * (left * right).sum(1)
    return [round(value) for value in 1000 * total / (np.linalg.norm(total) or 1)]


@cache
def _probes(side: str, size: int) -> Array:
    return exact.draw_normal(side, _SKETCH, size).astype(np.float32)


def _dense(update: Update) -> dict[str, Callable[[], Array]]:
    """Each changed weight's dW as a matrix, made when it is asked for. Both forms name a linear matrix alike."""
    if not isinstance(update, WholeModel):
        return {path: partial(np.matmul, own.b, own.a, dtype=np.float32) for path, own in update.items()}
    vector = update.vector
    paths = {names[0]: path for path, names in vector.matrices.items() if not is_experts(path)}

    def change(name: str) -> Array:
        values = np.atleast_2d(update.change(name))
        return values.T if name in paths and vector.tuned.architecture.transposed else values.reshape(len(values), -1)

    return {paths.get(name, vector.roles[name]): partial(change, name) for name in vector.changed}
