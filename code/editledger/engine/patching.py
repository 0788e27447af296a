"""Many patched runs at once. Each branches from an unpatched run at its first patched token and block."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from editledger.engine.core import HEAD, Engine, Hook
from editledger.engine.score import finite, picked
from editledger.engine.tree import Tree, tagged
from editledger.engine.walk import State, walk
from editledger.models.stored import Array
from editledger.models.tokens import Ids


@dataclass(frozen=True)
class Question:
    """A prompt, and the two continuations that are scored after it."""

    prompt: Ids
    answer: Ids
    foil: Ids

    def sequences(self, prompt: Ids | None = None) -> list[Ids]:
        """What the model must read to score the answer and the foil."""
        return [(prompt or self.prompt) + tokens[:-1] for tokens in (self.answer, self.foil)]

    def size(self, start: int = 0) -> int:
        """How many tokens run, from this position on."""
        return len(self.prompt) - start + len(self.answer) + len(self.foil) - 2


class Tap(NamedTuple):
    """Where a state is read: a module, and its "input" or "output"."""

    path: str
    side: str = "output"


class Readout:
    """Scores questions from the last block's output at its `nodes`. The tree holds each one's two sequences in turn."""

    def __init__(self, engine: Engine, questions: Sequence[Question], tree: Tree) -> None:
        self._engine = engine
        continuations = [tokens for question in questions for tokens in (question.answer, question.foil)]
        scored = [path[-len(tokens) :] for path, tokens in zip(tree.paths, continuations, strict=True)]
        self.nodes, self._rows = np.unique(np.concatenate(scored), return_inverse=True)
        self._targets = np.concatenate(continuations)
        self._firsts = np.cumsum([0, *map(len, continuations)])[:-1]

    def log_probs(self, final: Tensor) -> Array:
        """[questions, 2]: the summed log-probability of the answer, and of the foil."""
        return np.add.reduceat(self._picked(final, slice(None)), self._firsts).reshape(-1, 2)

    def margins(self, final: Tensor) -> Array:
        """The answer's less the foil's. Their first tokens share a softmax, which cancels and so is never taken."""
        values = np.empty(len(self._rows))
        later = np.setdiff1d(np.arange(len(values)), self._firsts)
        if len(later):
            values[later] = self._picked(final, later)
        words, columns = np.unique(self._targets[self._firsts], return_inverse=True)
        with _head_rows(self._engine, words):
            logits = self._engine.logits(final[self._rows[self._firsts[::2]]]).cpu().numpy()
        values[self._firsts] = finite(np.take_along_axis(logits, columns.reshape(-1, 2), 1)).ravel()
        sums: Array = np.add.reduceat(values, self._firsts)
        return np.asarray(sums[::2] - sums[1::2])

    def _picked(self, final: Tensor, points: slice | Array) -> Array:
        distinct, rows = np.unique(self._rows[points], return_inverse=True)
        return picked(self._engine, final[distinct], rows, self._targets[points])


@contextmanager
def _head_rows(engine: Engine, words: Array) -> Iterator[None]:
    """The head gives only these words' logits. The model's own norm, scale and softcap still apply."""
    head: Any = engine.modules[HEAD]
    weight = head.weight[words].float()
    bias = None if head.bias is None else head.bias[words].float()
    whole = head.forward
    head.forward = lambda x: torch.nn.functional.linear(x.to(weight), weight, bias)
    try:
        yield
    finally:
        head.forward = whole


class Unpatched:
    """One run of some questions, with what branches need of it: keys, values, block outputs and tapped states."""

    def __init__(self, engine: Engine, questions: Sequence[Question], starts: Sequence[int], taps: Collection[Tap]):
        """States are kept from each question's start on."""
        self.engine, self.questions = engine, questions
        self.tree = Tree([sequence for question in questions for sequence in question.sequences()])
        self._kept = np.unique(np.concatenate([path[starts[i // 2] :] for i, path in enumerate(self.tree.paths)]))
        wanted = {*taps, *(self.block(layer) for layer in range(len(engine.blocks)))}
        whole = walk(engine, self.tree)
        hooks: list[Hook] = []
        self._states = {}
        for side in ("input", "output"):
            paths = [tap.path for tap in wanted if tap.side == side]
            capturing, self._states[side] = whole.capture(paths, self._kept, side)
            hooks += capturing
        state = whole.advance(whole.start(), len(engine.blocks), hooks, keep=True)
        self.cache = state.cache
        self.readout = Readout(engine, questions, self.tree)
        self.final = whole.finish(state, hooks, at=self.readout.nodes)

    def block(self, layer: int) -> Tap:
        return Tap(self.engine.architecture.site(layer, "block"))

    def nodes(self, question: int) -> Array:
        """Those of its prompt come first."""
        return self.tree.paths[2 * question]

    def states(self, tap: Tap, nodes: Array) -> Tensor:
        return self._states[tap.side][tap.path][np.searchsorted(self._kept, nodes)]


class Branches:
    """Copies of questions' tails, each free to be patched. All that comes before a tail is read from the cache."""

    def __init__(self, unpatched: Unpatched, starts: Sequence[tuple[int, int]]) -> None:
        """Each branch is given as a question's index, and the first position that may be patched."""
        self._unpatched, self._engine = unpatched, unpatched.engine
        questions = [unpatched.questions[index] for index, _ in starts]
        sequences = []
        for branch, (question, (_, start)) in enumerate(zip(questions, starts, strict=True)):
            prompt = list(question.prompt)
            prompt[start] = tagged(prompt[start], branch)
            sequences += question.sequences(prompt)
        self._tree = tree = Tree(sequences)
        self._origins = np.empty(tree.size, np.int64)
        """For each node, the unpatched run's node of which it is a copy."""
        in_tail = np.zeros(tree.size, bool)
        for i, path in enumerate(tree.paths):
            index, start = starts[i // 2]
            self._origins[path] = unpatched.tree.paths[2 * index + i % 2]
            in_tail[path[start:]] = True
        self.walk = walk(self._engine, tree, np.flatnonzero(in_tail), self._cached)
        self.readout = Readout(self._engine, questions, tree)

    def nodes(self, branch: int) -> Array:
        """Those of its prompt come first."""
        return self._tree.paths[2 * branch]

    def margins(self, layer: int, hooks: Sequence[Hook]) -> Array:
        """Running from `layer` on. A hook on the block before it still takes effect."""
        return self.readout.margins(self.walk.finish(self._entering(layer), hooks, at=self.readout.nodes))

    def log_probs(self, layer: int, hooks: Sequence[Hook]) -> Array:
        """Likewise, but every node runs to the end, for hooks to watch."""
        final = self.walk.finish(self._entering(layer), hooks)
        return self.readout.log_probs(final[np.searchsorted(self.walk.nodes, self.readout.nodes)])

    def _entering(self, layer: int) -> State:
        state = self.walk.start()
        if layer and not self._engine.plain:
            entering = self._unpatched.states(self._unpatched.block(layer - 1), self._origins[self.walk.nodes])
            hidden = entering[None].split([chunk.shape[1] for chunk in state.hidden], 1)
            lenders = {source for source in self._engine.kv_source[layer:] if source < layer}
            state = State(layer, list(hidden), {source: self._copied(source) for source in lenders})
        return state

    def _cached(self, layer: int) -> Tensor | None:
        return self._copied(layer) if layer in self._unpatched.cache else None

    def _copied(self, layer: int) -> Tensor:
        held = self._unpatched.cache[layer]
        return held.index_select(2, torch.as_tensor(self._origins, device=held.device))

    def replace(self, tap: Tap, nodes: Array, values: Tensor, heads: Tensor | None, basis: Tensor | None) -> Hook:
        """A hook that puts `values` at these distinct nodes.

        At a matrix's input, it replaces only the `heads` [nodes, heads] that are true. With an orthonormal `basis`,
        the module's output changes only within its span.
        """
        _, put = self.walk.patch(tap.path, nodes, values)
        module = self._engine.modules[tap.path]
        if heads is not None:
            _, mark = self.walk.patch(tap.path, nodes, by_column(heads, values))

        def hook(x: Tensor, y: Tensor) -> Tensor:
            if heads is None:
                patched = put(x, y)
            else:
                chosen = mark(x, torch.zeros_like(x, dtype=torch.bool))
                patched = module.forward(torch.where(chosen, put(x, x), x)).to(y.device)
            if basis is None:
                return patched
            span = basis.to(y.device)
            return (y.float() + (patched.float() - y.float()) @ span.T @ span).to(y.dtype)

        return tap.path, hook


def by_column(heads: Tensor, like: Tensor) -> Tensor:
    """A mask over heads, as one over the columns in which they stand side by side."""
    return heads.to(like.device).repeat_interleave(like.shape[1] // heads.shape[1], 1)
