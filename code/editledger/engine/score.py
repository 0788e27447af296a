"""Teacher-forced scoring: chosen positions of many sequences, under every arm."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from editledger.engine.core import HEAD, Engine
from editledger.engine.tree import Tree, forests
from editledger.engine.updates import Updates
from editledger.engine.walk import Sink, State, Walk, walk
from editledger.errors import InvalidRun
from editledger.models.stored import Array
from editledger.models.tokens import Ids


@dataclass(frozen=True)
class Visit:
    """One tree, and the wanted positions that lie in it."""

    walk: Walk
    points: Array
    """Their numbers, counting through all sequences' positions in order."""
    nodes: Array
    """Their distinct nodes."""
    rows: Array
    """Each point's index in `nodes`."""


def visits(engine: Engine, sequences: Sequence[Ids], positions: Sequence[Sequence[int]]) -> Iterator[Visit]:
    """Trees of bounded size that together hold the wanted positions."""
    first = np.cumsum([0, *map(len, positions)])
    wanted = [i for i, at in enumerate(positions) if len(at)]
    engine.tokens.admit(sequences[i] for i in wanted)
    needed = {i: sequences[i][: max(positions[i]) + 1] for i in wanted}
    for table in False, True:  # under different rotary tables, not even a prefix is shared
        alike = [i for i in wanted if engine.past_switch(len(needed[i])) == table]
        for group in forests([needed[i] for i in alike], engine.tree_tokens):
            members = [alike[i] for i in group]
            tree = Tree([needed[i] for i in members])
            at = np.concatenate([path[list(positions[i])] for path, i in zip(tree.paths, members, strict=True)])
            points = np.concatenate([np.arange(first[i], first[i + 1]) for i in members])
            yield Visit(walk(engine, tree), points, *np.unique(at, return_inverse=True))


def forks(walk: Walk, updates: Updates, sink: Sink | None = None) -> list[State]:
    """For each arm, the state from which it runs alone."""
    start = walk.start()
    if updates.arms == 1:
        return [start]
    trunk = walk.advance(start, updates.fork, updates.of_arm(0), sink=sink)
    return [start if arm in updates.apart else trunk for arm in range(updates.arms)]


def final_states(visit: Visit, updates: Updates) -> list[Tensor]:
    """For each arm, the last block's output at the visit's nodes."""
    return [
        visit.walk.finish(state, updates.of_arm(arm), at=visit.nodes)
        for arm, state in enumerate(forks(visit.walk, updates))
    ]


def head_batches(engine: Engine, rows: Array) -> Iterator[tuple[slice, Array, Tensor]]:
    """Few enough states to project on the vocabulary at once, the points on them, and each point's row there."""
    order = np.argsort(rows, kind="stable")
    ordered, count = rows[order], int(rows.max()) + 1
    batches = math.ceil(count / engine.head_rows)
    step = math.ceil(count / batches)
    for first in range(0, count, step):
        points = order[slice(*np.searchsorted(ordered, [first, first + step]))]
        yield slice(first, first + step), points, engine.tensor(rows[points] - first)


def next_token(engine: Engine, hidden: Tensor, updates: Updates | None = None, arm: int = 0) -> Tensor:
    """Log-probabilities over the vocabulary."""
    with engine.hooked(hook for hook in (updates.of_arm(arm) if updates else ()) if hook[0] == HEAD):
        logits = engine.logits(hidden)
    return logits.log_softmax(-1) if logits.requires_grad else torch.log_softmax(logits, -1, out=logits)


def picked(
    engine: Engine, hidden: Tensor, rows: Array, targets: Array, updates: Updates | None = None, arm: int = 0
) -> Array:
    """The log-probability of each target after the state in its row."""
    values = np.empty(len(rows))
    for states, points, local in head_batches(engine, rows):
        log_probs = next_token(engine, hidden[states], updates, arm)
        values[points] = log_probs[local, engine.tensor(targets[points])].cpu().numpy()
    return finite(values)


def finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise not_finite()
    return values


def not_finite() -> InvalidRun:
    return InvalidRun("The model gave a value that is not finite. Try a wider dtype or a smaller edit.")


def log_probs(engine: Engine, updates: Updates, continued: Sequence[tuple[Ids, int]]) -> list[Array]:
    """For each sequence and start, its tokens' log-probabilities from there on, as [arms, tokens]."""
    return by_sequence(token_log_probs(updates, continued), continued)


def by_sequence(values: Array, continued: Sequence[tuple[Ids, int]]) -> list[Array]:
    return np.split(values, np.cumsum([len(tokens) - start for tokens, start in continued])[:-1], axis=1)


def token_log_probs(updates: Updates, continued: Sequence[tuple[Ids, int]]) -> Array:
    """The same, with all sequences end to end."""
    engine = updates.engine
    positions = [range(start - 1, len(tokens) - 1) for tokens, start in continued]
    targets = np.array([token for tokens, start in continued for token in tokens[start:]], np.int64)
    values = np.empty((updates.arms, len(targets)))
    for visit in visits(engine, [tokens for tokens, _ in continued], positions):
        for arm, hidden in enumerate(final_states(visit, updates)):
            values[arm, visit.points] = picked(engine, hidden, visit.rows, targets[visit.points], updates, arm)
    return values


def activations(
    engine: Engine,
    updates: Updates,
    sequences: Sequence[Ids],
    positions: Sequence[Sequence[int]],
    modules: dict[str, int],
    sides: Sequence[str],
) -> dict[str, dict[str, Tensor]]:
    """By side ("input" or "output") and module (given with its layer), a row for each position, under arm 0.

    A module is any linear matrix, `lm_head` included, or a block, whose input and output are the residual stream.
    """
    count = sum(map(len, positions))
    in_blocks = [path for path in modules if path != HEAD]
    captured: dict[str, dict[str, Tensor]] = {side: {} for side in sides}
    for visit in visits(engine, sequences, positions):
        hooks, found = updates.of_arm(0), {}
        for side in sides:
            taps, found[side] = visit.walk.capture(in_blocks, visit.nodes, side)
            hooks += taps
        hidden = visit.walk.finish(visit.walk.start(), hooks, engine.blocks_to_reach(modules), at=visit.nodes)
        for side, path in product(sides, modules):
            values = _at_head(engine, updates, hidden, side) if path == HEAD else found[side].pop(path)
            values = values.cpu()
            finite(values.sum(dtype=torch.float32).numpy())
            if path not in captured[side]:
                captured[side][path] = values.new_empty(count, values.shape[1])
            rows = values.index_select(0, torch.from_numpy(visit.rows))
            captured[side][path].index_copy_(0, torch.from_numpy(visit.points), rows)
    return captured


def _at_head(engine: Engine, updates: Updates, hidden: Tensor, side: str) -> Tensor:
    normed = engine.head_input(hidden)
    if side == "input":
        return normed
    with engine.hooked(hook for hook in updates.of_arm(0) if hook[0] == HEAD):
        logits: Tensor = engine.modules[HEAD](normed)
    return logits
