"""The NP/Z assay: patch the noun's state between comma conditions, and score both readings.

Everything before the noun runs once. The noun and both completions form one tree of tails, which baseline,
capture and every patch run in the same shapes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from editledger.engine.core import Engine
from editledger.engine.score import activations, picked
from editledger.engine.tree import Tree, tagged
from editledger.engine.updates import Updates
from editledger.engine.walk import State, walk
from editledger.errors import BadInput, InvalidRun
from editledger.experiments.assay import require_identity
from editledger.experiments.npz.judgement import RANDOM, identity_error
from editledger.experiments.npz.schema import Assay
from editledger.formats.families import CONDITIONS, Family
from editledger.models.tokens import Ids, Tokens
from editledger.record.files import Json, sha256

_FAMILIES_AT_ONCE = 8


@dataclass(frozen=True)
class _Item:
    """One condition of one family."""

    family: Family
    condition: str
    prefix: Ids
    main: Ids
    object: Ids
    first_word: int
    """Tokens in the main completion's first word."""


def _items(tokens: Tokens, families: Sequence[Family], *, lexical: bool = False) -> list[_Item]:
    items = []
    for family in families:
        words = family.main.split()
        for condition in CONDITIONS:
            text = (family.lexical if lexical else family.prefixes)[condition]
            opening = family.main[: family.main.index(words[0]) + len(words[0])].rstrip(".,;:!?")
            try:
                (main, start), (other, _) = tokens.continued([(text, family.main), (text, family.object)])
                first = len(tokens.continued([(text, opening)])[0][0]) - start if family.main[0] == " " else 1
            except BadInput as error:
                raise InvalidRun(f"Bad alignment in family {family.name}: {error}") from None
            items.append(_Item(family, condition, main[:start], main[start:], other[start:], first))
        _require_aligned(items[-len(CONDITIONS) :])
    return items


def _require_aligned(items: Sequence[_Item]) -> None:
    if len({(item.prefix[-1], tuple(item.main), tuple(item.object)) for item in items}) > 1:
        raise InvalidRun(f"Bad alignment in family {items[0].family.name}: its prefixes do not end in the same token.")


class _Tails:
    def __init__(self, engine: Engine, items: list[_Item], site: str, blocks: Sequence[int]) -> None:
        self.engine, self.items, self._site = engine, items, site
        completions = [(i, item, tokens) for i, item in enumerate(items) for tokens in (item.main, item.object)]
        engine.tokens.admit(item.prefix + tokens for _, item, tokens in completions)
        tree = Tree([[*item.prefix[:-1], tagged(item.prefix[-1], i), *tokens[:-1]] for i, item, tokens in completions])
        scored = [path[len(item.prefix) - 1 :] for path, (_, item, _) in zip(tree.paths, completions, strict=True)]
        self.nouns = np.array([nodes[0] for nodes in scored[::2]])
        in_tail = tree.below(self.nouns)
        trunk = walk(engine, tree, np.flatnonzero(~in_tail))
        held = trunk.advance(trunk.start(), len(engine.blocks), keep=True).cache
        self.walk = walk(engine, tree, np.flatnonzero(in_tail), lambda at: held[at].clone() if at in held else None)

        self._rows = np.searchsorted(self.walk.nodes, np.concatenate(scored))
        self._targets = np.concatenate([tokens for _, _, tokens in completions])
        self._ends = np.cumsum([len(nodes) for nodes in scored])[:-1]
        taps, self._captured = self.walk.capture([self._path(block) for block in blocks], self.nouns)
        self._crossed: dict[int, list[Json]] = {}
        self._resume: dict[int, State] = {}
        state = self.walk.start()
        for block in blocks:  # a patch of a block's output needs only the blocks after it
            self._resume[block] = state = self.walk.advance(state, block + (site == "block"), taps)
        self._final = self.walk.finish(state, taps)

    @cached_property
    def baseline(self) -> list[Json]:
        return self._scores(self._final)

    def _path(self, block: int) -> str:
        return self.engine.architecture.site(block, self._site)

    def states(self, block: int) -> Tensor:
        """Each item's unpatched state at its noun."""
        return self._captured[self._path(block)]

    def patched(self, block: int, values: Tensor) -> list[Json]:
        taps, arrived = self.walk.capture([self._path(block)], self.nouns)
        final = self.walk.finish(self._resume[block], [self.walk.patch(self._path(block), self.nouns, values), *taps])
        # A dead hook would pass the identity check.
        if not torch.equal(arrived[self._path(block)], values):
            raise InvalidRun(f"A patch at block {block} did not arrive.")
        return self._scores(final)

    def _scores(self, final: Tensor) -> list[Json]:
        values = np.split(picked(self.engine, final, self._rows, self._targets), self._ends)
        return [
            {
                "main_logp": main.sum(),
                "object_logp": other.sum(),
                "first_word_logp": main[: item.first_word].sum(),
            }
            for item, main, other in zip(self.items, values[::2], values[1::2], strict=True)
        ]

    def rows(
        self, intervention: str, block: int | None, scores: list[Json], more: Sequence[Json] = ()
    ) -> Iterator[Json]:
        for i, (item, score) in enumerate(zip(self.items, scores, strict=True)):
            about = {"family": item.family.name, "split": item.family.split, "condition": item.condition}
            counts = {
                "main_tokens": len(item.main),
                "object_tokens": len(item.object),
                "recipient_position": len(item.prefix) - 1,
            }
            yield (about | {"intervention": intervention, "block": block} | score | counts | (more[i] if more else {}))

    def cross(self, block: int) -> list[Json]:
        donors = [i ^ 1 for i in range(len(self.items))]  # the same verb, the other punctuation
        states = self.states(block)
        scores = self._crossed[block] = self._crossed.get(block) or self.patched(block, states[donors])
        if scores == self.baseline and not torch.equal(states, states[donors]):
            raise InvalidRun(f"The cross patches at block {block} changed no score, so they did not arrive.")
        return list(self.rows("cross", block, scores, _positions([self.items[i] for i in donors])))


def _positions(donors: Sequence[_Item]) -> list[Json]:
    return [{"donor_position": len(item.prefix) - 1} for item in donors]


class Npz:
    def __init__(self, engine: Engine, assay: Assay) -> None:
        self.engine, self.assay = engine, assay
        self._swept: _Tails | None = None
        """The last group swept, whose baseline and cross patches need not run again beside their controls."""

    def sweep(self, families: Sequence[Family]) -> list[Json]:
        """Baselines, and cross patches at every block but the last, which feeds the readout directly."""
        if len(self.engine.blocks) < 2:
            raise BadInput("The assay needs a model with at least two blocks.")
        return self._in_groups(families, self._sweep)

    def evaluate(self, families: Sequence[Family], block: int) -> list[Json]:
        """Baselines, and the cross patch beside its controls at one block."""
        return self._in_groups(families, lambda group: self._evaluate(group, block))

    def _in_groups(self, families: Sequence[Family], work: Callable[[Sequence[Family]], list[Json]]) -> list[Json]:
        groups = [families[i : i + _FAMILIES_AT_ONCE] for i in range(0, len(families), _FAMILIES_AT_ONCE)]
        return self.engine.within_memory(lambda: [row for group in groups for row in work(group)])

    def _sweep(self, group: Sequence[Family]) -> list[Json]:
        blocks, self._swept = range(len(self.engine.blocks) - 1), None
        self._swept = tails = _Tails(self.engine, _items(self.engine.tokens, group), self.assay.site, blocks)
        return [*tails.rows("baseline", None, tails.baseline), *(row for block in blocks for row in tails.cross(block))]

    def _evaluate(self, group: Sequence[Family], block: int) -> list[Json]:
        engine, assay = self.engine, self.assay
        items, others = _items(engine.tokens, group), _items(engine.tokens, group, lexical=True)
        for item, other in zip(items, others, strict=True):
            _require_aligned([item, other])
        tails = (
            self._swept if self._swept and self._swept.items == items else _Tails(engine, items, assay.site, [block])
        )
        own = tails.states(block)
        rows = [*tails.rows("baseline", None, tails.baseline), *tails.cross(block)]
        rows += tails.rows("identity", block, tails.patched(block, own), _positions(items))
        require_identity(identity_error(rows))

        wanted = (own[[i ^ 1 for i in range(len(items))]].float() - own.float()).norm(dim=1)
        controls = {"lexical": self._toward(others, items, own, block)}
        controls |= {
            name: engine.tensor(np.stack([_gaussian(assay, i, block, name, own.shape[1]) for i in items]))
            for name in RANDOM
        }
        for name, raw in controls.items():
            values, norms = _displaced(own, raw, wanted, [f"{name} control of {i.family.name}" for i in items])
            donors = _positions(others) if name == "lexical" else [{}] * len(items)
            rows += tails.rows(
                name, block, tails.patched(block, values), [a | b for a, b in zip(donors, norms, strict=True)]
            )
        return rows

    def _toward(self, donors: list[_Item], items: list[_Item], own: Tensor, block: int) -> Tensor:
        """From each item's state to its donor's. Donors run only as far as their noun and this block."""
        engine, path = self.engine, self.engine.architecture.site(block, self.assay.site)
        prefixes, nouns = [donor.prefix for donor in donors], [[len(donor.prefix) - 1] for donor in donors]
        states = activations(engine, Updates(engine, [{}]), prefixes, nouns, {path: block}, ["output"])["output"][path]
        # Equal prefixes differ by rounding here, since they ran in other shapes. That is no direction.
        distinct = engine.tensor([donor.prefix != item.prefix for donor, item in zip(donors, items, strict=True)])
        return (states.to(engine.device).float() - own.float()) * distinct[:, None]


def _gaussian(assay: Assay, item: _Item, block: int, name: str, width: int) -> np.ndarray:
    direction = "into no comma" if item.condition.endswith("no_comma") else "into comma"
    seed = int(sha256(f"{assay.seed} {item.family.name} {block} {direction} {name}".encode()), 16)
    return np.random.default_rng(seed).standard_normal(width, np.float32)


def _displaced(own: Tensor, raw: Tensor, wanted: Tensor, names: list[str]) -> tuple[Tensor, list[Json]]:
    """States moved by `wanted` along `raw` in float32, then rounded to the model's dtype."""
    length = raw.norm(dim=1)
    for name, zero in zip(names, ((length == 0) & (wanted > 0)).tolist(), strict=True):
        if zero:
            raise InvalidRun(f"The {name} has a zero direction, which cannot be scaled.")
    scale = torch.where(length > 0, wanted / length, 0)
    values = (own.float() + scale[:, None] * raw).to(own.dtype)
    logged = torch.stack([wanted, (values.float() - own.float()).norm(dim=1), length, scale], 1).tolist()
    return values, [
        dict(zip(("requested_norm", "actual_norm", "raw_norm", "scale"), row, strict=True)) for row in logged
    ]
