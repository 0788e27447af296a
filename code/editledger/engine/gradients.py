"""A forward pass that is differentiable in vectors added to one module's output."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from editledger.engine.core import Engine
from editledger.engine.score import next_token
from editledger.engine.tree import Tree, tagged
from editledger.engine.updates import Updates
from editledger.engine.walk import Cache, walk
from editledger.errors import BadInput
from editledger.models.architectures import layer_of
from editledger.models.stored import Array
from editledger.models.tokens import Ids

Positions = Sequence[Sequence[int]]
"""For each sequence, some of its positions."""


class AddedVectors:
    """Sequences made ready for an optimisation of vectors that are added to a module's output, under arm 0.

    What the vectors cannot change runs once, here: the blocks below the module, and the tokens before the first
    addition. Each call of `log_probs` runs only the rest, and so does its backward pass. All the sequences form one
    batch, whose activations are held until that pass.
    """

    def __init__(
        self, engine: Engine, updates: Updates, sequences: Sequence[Ids], path: str, added: Positions, read: Positions
    ) -> None:
        layer = layer_of(path)
        if layer is None or path not in engine.modules:
            raise BadInput(f"A vector can be added to a block or to a module inside one, and {path} is neither.")
        engine.tokens.admit(sequences)
        _require_inside(sequences, added, read)
        self._engine, self._updates, self._path = engine, updates, path
        tree = Tree([_set_apart(tokens, at, i) for i, (tokens, at) in enumerate(zip(sequences, added, strict=True))])
        self._added, self._read = _nodes(tree, added), _nodes(tree, read)
        changing = tree.below(np.concatenate([self._added, self._read]))
        resume = layer + 1 if path == engine.architecture.site(layer, "block") else layer

        with _with_autograd():
            fixed = walk(engine, tree, np.flatnonzero(~changing))
            held = fixed.advance(fixed.start(), len(engine.blocks), updates.of_arm(0), keep=True).cache
            self._walk = walk(engine, tree, np.flatnonzero(changing), partial(_copy, held))
            self._state = self._walk.advance(self._walk.start(), resume, updates.of_arm(0))
        for below in range(resume):
            held.pop(below, None)

    def log_probs(self, vectors: Tensor, order: Array | slice = slice(None)) -> Tensor:
        """The next token's log-probabilities at each read position in this `order`, as [positions, vocabulary].

        `vectors` has a row for each added position, counting through the sequences in order. Index a parameter to
        give several positions one vector.
        """
        if vectors.ndim != 2 or len(vectors) != len(self._added):
            raise BadInput(f"{len(self._added)} positions need a vector each, and {list(vectors.shape)} was given.")
        with _with_autograd():
            addition = self._walk.add(self._path, self._added, vectors)
            hidden = self._walk.finish(self._state, [*self._updates.of_arm(0), addition], at=self._read[order])
            return next_token(self._engine, hidden, self._updates)


def differentiable_log_probs(
    engine: Engine,
    updates: Updates,
    sequences: Sequence[Ids],
    path: str,
    added: Positions,
    vectors: Tensor,
    read: Positions,
) -> Tensor:
    """One step of `AddedVectors`. For many steps on the same sequences, keep one of those."""
    return AddedVectors(engine, updates, sequences, path, added, read).log_probs(vectors)


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Even what needs no gradient is made here, since a backward pass cannot use inference mode's tensors."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _copy(cache: Cache, layer: int) -> Tensor | None:
    return cache[layer].clone() if layer in cache else None


def _require_inside(sequences: Sequence[Ids], added: Positions, read: Positions) -> None:
    if not len(sequences) == len(added) == len(read):
        raise BadInput("Each sequence needs its own list of added positions and of read ones, even if it is empty.")
    if not any(map(len, read)):
        raise BadInput("No position is read.")
    for tokens, adding, reading in zip(sequences, added, read, strict=True):
        if len(set(adding)) < len(adding):
            raise BadInput(f"A position takes one vector, and {list(adding)} names one twice.")
        for at in (*adding, *reading):
            if not 0 <= at < len(tokens):
                raise BadInput(f"Position {at} lies outside a sequence of {len(tokens)} tokens.")


def _set_apart(tokens: Ids, added: Sequence[int], number: int) -> Ids:
    """From its first addition on, a sequence shares no node with another."""
    first = min(added, default=None)
    return [tagged(token, number) if at == first else token for at, token in enumerate(tokens)]


def _nodes(tree: Tree, positions: Positions) -> Array:
    return np.concatenate([path[list(at)] for path, at in zip(tree.paths, positions, strict=True)])
