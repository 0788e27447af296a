"""A tuned model less its base, tensor by tensor (Ilharco and others, 2023)."""

import math
import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from editledger.errors import BadInput, some
from editledger.models import exact, facts
from editledger.models.architectures import HEAD
from editledger.models.checkpoint import Checkpoint
from editledger.models.stored import FLOATS, Array, Stored, in_parallel
from editledger.schema.base import Base, shareable

EMBEDDINGS = "embeddings"
_BUFFER = re.compile(r"(^|\.)((attn|attention)\.(masked_)?bias|inv_freq)$")
"""Masks and rotary tables, which older releases of transformers saved beside the weights."""
_BAND = 1 << 20


class TaskVector:
    """Pairs each weight of a tuned model with the base's, whatever program saved the two."""

    def __init__(self, base: Checkpoint, tuned: Checkpoint, source: Base) -> None:
        """`source` is how the tuned model was found."""
        self.base, self.tuned, self.source = base, tuned, source
        self.name = shareable(source.model)
        for checkpoint, which in ((base, "the base"), (tuned, self.name)):
            if checkpoint.quantised:
                raise BadInput(
                    f"The weights of {which} are quantised, and a difference would be mostly their rounding."
                )
        kinds = tuned.architecture.model_type, base.architecture.model_type
        if kinds[0] != kinds[1]:
            raise self._other_shape("it is a {} model, and the base a {}".format(*kinds))
        if tuned.layers != base.layers:
            raise self._other_shape(f"it has {tuned.layers} layers, and the base {base.layers}")
        ours, theirs = _weights(base), _weights(tuned)
        head = ours.pop(HEAD, None)
        if HEAD in theirs:
            ours[HEAD] = head or ours.get(EMBEDDINGS, "")
        elif head and base.hashes[head] != base.hashes.get(ours.get(EMBEDDINGS, "")):
            raise self._other_shape(f"it lacks {head}")
        for has, lacks, verb in ((ours, theirs, "lacks"), (theirs, ours, "has the further")):
            odd = [stored for role, stored in has.items() if not lacks.get(role)]
            if odd:
                raise self._other_shape(f"it {verb} {some(odd, 2)}")
        self.roles = {stored: role for role, stored in theirs.items()}
        """By the tuned model's name of each weight, a name that does not depend on who saved it."""
        self._before = {stored: base.tensors[ours[role]] for stored, role in self.roles.items()}
        for stored, before in self._before.items():
            shape = tuned.tensors[stored].shape
            if shape != before.shape:
                raise self._other_shape(f"its {stored} is {list(shape)}, and the base's {list(before.shape)}")

    def _other_shape(self, how: str) -> BadInput:
        return BadInput(
            f"The checkpoint {self.name} is not of the base's shape: {how}. Name the model that it was made from as "
            "[base], or run both in a harness and `compare` their outcomes."
        )

    def before(self, name: str) -> Array:
        return _as_float32(self._before[name])

    def difference(self, name: str) -> Array:
        difference = _as_float32(self.tuned.tensors[name])
        difference -= self.before(name)
        return difference

    @cached_property
    def _squares(self) -> dict[str, list[float]]:
        """Of each weight: the squared norms of its difference and of the base's."""

        def squares(name: str) -> list[float]:
            return [_sum_of_squares(self.difference(name)), _sum_of_squares(self.before(name))]

        file = facts.place("differences", [self.base.digest, self.tuned.digest])
        found = facts.remembered(file, lambda: dict(zip(self.roles, in_parallel(squares, self.roles), strict=True)))
        spoilt = [name for name, (moved, _) in found.items() if not math.isfinite(moved)]
        if spoilt:
            raise BadInput(f"The checkpoint {self.name} holds values that are not finite, in {some(spoilt)}.")
        return found

    @property
    def changed(self) -> list[str]:
        return [name for name in self.roles if self._squares[name][0]]

    def norm(self, names: Iterable[str]) -> float:
        return math.sqrt(math.fsum(self._squares[name][0] for name in names))

    def share(self, names: list[str]) -> float:
        """|dW| / |W| over these weights."""
        whole = math.sqrt(math.fsum(self._squares[name][1] for name in names))
        return self.norm(names) / whole if whole else float(self.norm(names) > 0)

    @cached_property
    def matrices(self) -> dict[str, list[str]]:
        """The stored names of each linear matrix of the blocks, by its path in the base."""
        spelt = self.tuned.architecture.matrices.values()
        return dict(zip(self.base.architecture.matrices, spelt, strict=True))

    @cached_property
    def others(self) -> dict[str, list[str]]:
        """Every weight that is no linear matrix of the blocks, by its kind."""
        linear = {name for names in self.matrices.values() for name in names}
        kinds: dict[str, list[str]] = {}
        for name, role in self.roles.items():
            if name not in linear:
                kinds.setdefault(_kind(role), []).append(name)
        return dict(sorted(kinds.items()))


def _weights(checkpoint: Checkpoint) -> dict[str, str]:
    """Stored names by their roles."""
    special = {checkpoint.head_name: HEAD, checkpoint.embeddings_name: EMBEDDINGS}
    return {
        special.get(name) or checkpoint.architecture.bare_name(name): name
        for name, stored in checkpoint.tensors.items()
        if stored.dtype in FLOATS and not _BUFFER.search(name)
    }


def _kind(role: str) -> str:
    if role in (HEAD, EMBEDDINGS):
        return "head" if role == HEAD else EMBEDDINGS
    if re.search(r"norm|(^|\.)ln_", role):
        return "norms"
    return "biases" if role.endswith("bias") else "other weights"


def _as_float32(stored: Stored) -> Array:
    return stored.whole().astype(np.float32, copy=False)


def _sum_of_squares(values: Array) -> float:
    if not np.isfinite(values).all():
        return math.inf
    flat = values.ravel()
    return math.fsum(exact.sum_of_squares(flat[None, at : at + _BAND]) for at in range(0, len(flat), _BAND))
