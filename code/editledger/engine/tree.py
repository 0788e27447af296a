"""Sequences as a token tree, in which a shared prefix stands once."""

from collections.abc import Iterator, Sequence

import numpy as np

from editledger.models.stored import Array
from editledger.models.tokens import Ids, shared_length

_TAG = 1 << 32


def tagged(token: int, tag: int) -> int:
    """The same token to the model, but a node of its own in a tree, so that a patch there touches no other row."""
    return token + (tag + 1) * _TAG


class Tree:
    """Holds a node for each distinct prefix of its sequences, with its token, its depth and a sequence that owns it.

    Nodes are numbered depth first, so the descendants of node j are those from j up to `end[j]`.
    """

    def __init__(self, sequences: Sequence[Ids]) -> None:
        self.paths: list[Array] = [np.empty(0, np.int64)] * len(sequences)
        """The node of each token of each sequence."""
        size = sum(map(len, sequences))
        self.token, self.depth, self.end, self.owner = np.empty((4, size), np.int64)
        path, previous, count = np.empty(0, np.int64), Ids(), 0
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            tokens = sequences[index]
            shared = shared_length(previous, tokens)
            new = slice(count, count + len(tokens) - shared)
            self.end[path[shared:]] = count
            self.token[new] = tokens[shared:]
            self.depth[new] = range(shared, len(tokens))
            self.owner[new] = index
            self.paths[index] = path = np.concatenate([path[:shared], np.arange(new.start, new.stop)])
            previous, count = tokens, new.stop
        self.end[path] = count
        self.size = count
        self.token = self.token[:count] % _TAG

    def seen_by(self, nodes: Array) -> Array:
        """These sorted nodes and all their ancestors."""
        first = nodes[0]
        between = np.arange(first, nodes[-1] + 1)
        wanted = nodes[np.searchsorted(nodes, between)] < self.end[between]
        return np.concatenate([self.paths[self.owner[first]][: self.depth[first]], between[wanted]])

    def below(self, nodes: Array) -> Array:
        """For every node, whether it is one of these or can see one."""
        inside = np.zeros(self.size, bool)
        for node in nodes:
            inside[node : self.end[node]] = True
        return inside


def forests(sequences: Sequence[Ids], most_nodes: int) -> Iterator[list[int]]:
    """The sequences' indices, in groups that share the most and make trees of bounded size."""
    group: list[int] = []
    nodes = 0
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        tokens = sequences[index]
        new = len(tokens) - (shared_length(sequences[group[-1]], tokens) if group else 0)
        if group and nodes + new > max(most_nodes, len(tokens) * 5 // 4):
            yield group
            group, nodes, new = [], 0, len(tokens)
        group.append(index)
        nodes += new
    if group:
        yield group
