"""The patched runs of an assay: the sweep over every site, and the selected sites beside their controls."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from editledger.engine.core import Engine, Hook
from editledger.engine.patching import Branches, Tap, Unpatched, by_column
from editledger.errors import BadInput, InvalidRun
from editledger.experiments.assay import require_identity
from editledger.experiments.patching.alignment import Aligned, Side, tap_of
from editledger.experiments.patching.judgement import NOISE, identity_error
from editledger.experiments.patching.schema import Part, Patching
from editledger.experiments.patching.sites import Site
from editledger.models.exact import draw_normal
from editledger.models.stored import Array
from editledger.models.tokens import shared_length
from editledger.record.files import Json

T = TypeVar("T")
Tell = Callable[[int, int], None]
"""Told how many items are done, and of how many."""
_PLACES = 6
"""Decimals of a nat that are kept of a sweep's margins. float32 gives no more."""


class Patcher:
    """Patches items on one loaded base, a bounded number of tokens at a time."""

    def __init__(self, engine: Engine, assay: Patching, dev: Sequence[Aligned], basis: Tensor | None = None) -> None:
        self.engine, self.assay, self.dev, self.basis = engine, assay, dev, basis
        self.means: dict[tuple[Tap, str], Tensor] = {}
        """By position, the mean state of the development items' prompts, clean and corrupt."""

    def sweep(self, sites: Sequence[Site], tell: Tell = lambda *_: None) -> list[Json]:
        """For each development item, its margins: clean, corrupt, and with each site patched alone."""
        return self._in_groups(self.dev, sites, lambda group: group.sweep(sites), tell)

    def evaluate(
        self,
        items: Sequence[Aligned],
        selected: Sequence[Site],
        others: Mapping[str, Sequence[Site]],
        tell: Tell = lambda *_: None,
    ) -> list[Json]:
        """For each item, its scores with the selected sites patched, under their controls, and with other sets."""
        sites = [*selected, *(site for chosen in others.values() for site in chosen)]
        rows = self._in_groups(items, sites, lambda group: _Trial(group, sites).rows(selected, others), tell)
        require_identity(identity_error(rows))
        return rows

    def tap(self, site: Site) -> Tap:
        return tap_of(self.engine.architecture, site.part, site.layer)

    def position(self, site: Site) -> str:
        return site.position or self.assay.positions_of(site.part)

    def _in_groups(
        self, items: Sequence[Aligned], sites: Sequence[Site], work: "Callable[[_Group], list[Json]]", tell: Tell
    ) -> list[Json]:
        places = {(self.tap(site), self.position(site)) for site in sites}

        def every_group() -> list[Json]:
            if self.assay.intervention == "mean" and places - self.means.keys():
                self.means |= self._means(places)
            rows: list[Json] = []
            for members in self._groups(items):
                tell(len(rows), len(items))
                rows += work(_Group(self, members, places))
            return rows

        return self.engine.within_memory(every_group)

    def _groups(self, items: Sequence[Aligned]) -> Iterator[list[Aligned]]:
        for _, alike in groupby(items, self._past_switch):  # under different rotary tables, no prefix is shared
            members = list(alike)
            sizes = [item.clean.question.size() + item.corrupt.question.size() for item in members]
            yield from _batches(members, sizes, 2 * self.engine.chunk_tokens)

    def _past_switch(self, item: Aligned) -> bool:
        sequences = [*item.clean.question.sequences(), *item.corrupt.question.sequences()]
        tables = {self.engine.past_switch(len(sequence)) for sequence in sequences}
        if len(tables) > 1:
            raise BadInput(
                f"Item {item.item.id} has texts on both sides of {self.engine.rotary_switch} tokens, where this base "
                "changes how it encodes positions. Start a new entry in which it is shorter or longer."
            )
        return tables.pop()

    def _means(self, places: set[tuple[Tap, str]]) -> dict[tuple[Tap, str], Tensor]:
        sums: dict[tuple[Tap, str], Tensor] = {}
        counts = dict.fromkeys(places, 0)
        for members in self._groups(self.dev):
            sides = [side for item in members for side in (item.clean, item.corrupt)]
            run = Unpatched(self.engine, [side.question for side in sides], [0] * len(sides), {t for t, _ in places})
            for place in places:
                tap, position = place
                nodes = np.concatenate([run.nodes(i)[_averaged(side, position)] for i, side in enumerate(sides)])
                sums[place] = run.states(tap, nodes).float().sum(0) + sums.get(place, 0)
                counts[place] += len(nodes)
        return {place: (sums[place] / counts[place]).to(self.engine.dtype) for place in places}


def _averaged(side: Side, position: str) -> list[int]:
    """Of all tokens the first is left out: its state is unlike any other's, and far longer."""
    tokens = list(side.positions[position])
    return tokens[1:] if position == "all" and len(tokens) > 1 else tokens


def _batches(things: Sequence[T], sizes: Sequence[int], most: int) -> Iterator[list[T]]:
    """Runs of nearly equal size, each within `most` but for its last member."""
    if not things:
        return
    total = sum(sizes)
    numbers = np.cumsum([0, *sizes[:-1]]) * -(-total // most) // total
    for indices in np.split(np.arange(len(things)), np.flatnonzero(np.diff(numbers)) + 1):
        yield [things[index] for index in indices]


@dataclass(frozen=True)
class _Targets:
    """The tokens at which one module is patched."""

    nodes: Array
    """In the branches' tree."""
    donors: Array
    """In the unpatched tree."""
    positions: list[str]
    heads: Tensor | None
    """[nodes, heads], true where a head is patched."""


class _Group:
    """Some items' unpatched runs. Question 2i is the one of item i that is patched, and 2i + 1 is the other."""

    def __init__(self, patcher: Patcher, items: list[Aligned], places: set[tuple[Tap, str]]) -> None:
        self.patcher, self.items = patcher, items
        positions = {position for _, position in places}
        self.pairs = [{position: self._paired(item, position) for position in positions} for item in items]
        """For each item and position: each token that is patched, with the donor's token."""
        questions, starts = [], []
        for item, pairs in zip(items, self.pairs, strict=True):
            for role, side in enumerate(self.reordered(item.clean, item.corrupt)):
                tokens = [pair[role] for paired in pairs.values() for pair in paired]
                questions.append(side.question)
                starts.append(min([len(side.question.prompt) - 1, *tokens]))
        self.run = Unpatched(patcher.engine, questions, starts, {tap for tap, _ in places})

    def reordered(self, first: T, second: T) -> tuple[T, T]:
        """From clean and corrupt to recipient and donor, or back."""
        return (second, first) if self.patcher.assay.restores else (first, second)

    def _paired(self, item: Aligned, position: str) -> list[tuple[int, int]]:
        assay = self.patcher.assay
        recipient, donor = self.reordered(item.clean, item.corrupt)
        if assay.ablates:
            tokens = _averaged(recipient, position) if assay.intervention == "mean" else recipient.positions[position]
            return [(token, len(donor.question.prompt) - 1) for token in tokens]
        shared = shared_length(recipient.question.prompt, donor.question.prompt)
        from_the_end = zip(recipient.positions[position][::-1], donor.positions[position][::-1], strict=False)
        # Before the first difference both runs have the same states, so a patch there is none.
        return [(ours, theirs) for ours, theirs in from_the_end if not ours == theirs < shared][::-1]

    def targets(self, branches: Branches, wanted: Iterable[tuple[int, int, Site]]) -> _Targets:
        """From branches, each with its item and a site. The sites are of one part, and their layer is not read."""
        found: dict[int, tuple[int, str]] = {}
        heads: list[tuple[int, int]] = []
        for branch, item, site in wanted:
            position = self.patcher.position(site)
            for ours, theirs in self.pairs[item][position]:
                node = int(branches.nodes(branch)[ours])
                found[node] = self.run.nodes(2 * item + 1)[theirs], position
                if site.head is not None:
                    heads.append((node, site.head))
        nodes = np.array(sorted(found), np.int64)
        mask = None
        if heads:
            mask = torch.zeros(len(nodes), self.patcher.engine.heads, dtype=torch.bool)
            mask[np.searchsorted(nodes, [node for node, _ in heads]), [head for _, head in heads]] = True
        donors = np.array([found[node][0] for node in nodes], np.int64)
        return _Targets(nodes, donors, [found[node][1] for node in nodes], mask)

    def values(self, tap: Tap, targets: _Targets) -> Tensor:
        """What the intervention puts at the targets."""
        if self.patcher.assay.intervention == "mean":
            return torch.stack([self.patcher.means[tap, position] for position in targets.positions])
        states = self.run.states(tap, targets.donors)
        return torch.zeros_like(states) if self.patcher.assay.intervention == "zero" else states

    def sweep(self, sites: Sequence[Site]) -> list[Json]:
        rows = []
        for own, other in self.run.readout.margins(self.run.final).round(_PLACES).reshape(-1, 2).tolist():
            clean, corrupt = self.reordered(own, other)
            rows.append({"clean": clean, "corrupt": corrupt, "patched": {site.name: own for site in sites}})
        for part in self.patcher.assay.sites:
            for item, site, margin in self._swept(part, [site for site in sites if site.part == part]):
                rows[item]["patched"][site.name] = margin
        return rows

    def _swept(self, part: Part, sites: list[Site]) -> Iterator[tuple[int, Site, float]]:
        """One branch for each item, position and head serves every layer."""
        patcher = self.patcher
        layers = sorted({site.layer for site in sites})
        cells, starts = [], []
        for item, pairs in enumerate(self.pairs):
            for site in sites:
                if site.layer == layers[0] and pairs[patcher.position(site)]:
                    cells.append((item, site))
                    starts.append((2 * item, pairs[patcher.position(site)][0][0]))
        sizes = [self.run.questions[question].size(start) for question, start in starts]
        for batch in _batches(range(len(cells)), sizes, 2 * patcher.engine.chunk_tokens):
            branches = Branches(self.run, [starts[i] for i in batch])
            targets = self.targets(branches, [(branch, *cells[i]) for branch, i in enumerate(batch)])
            for layer in layers:
                tap = tap_of(patcher.engine.architecture, part, layer)
                hook = branches.replace(tap, targets.nodes, self.values(tap, targets), targets.heads, patcher.basis)
                margins = branches.margins(_first_block(part, layer), [hook])
                for i, margin in zip(batch, margins.round(_PLACES).tolist(), strict=True):
                    item, site = cells[i]
                    yield item, site._replace(layer=layer), margin


def _first_block(part: Part, layer: int) -> int:
    """The first that must run again. A patch of a block's output needs only the blocks after it."""
    return layer + 1 if part == "block" else layer


class _Trial:
    """One branch for each item of a group. The baseline, every patch and every control run it in the same shapes."""

    def __init__(self, group: _Group, sites: Sequence[Site]) -> None:
        self.group, self.patcher = group, group.patcher
        starts = []
        for item, pairs in enumerate(group.pairs):
            last = len(group.run.questions[2 * item].prompt) - 1
            starts.append((2 * item, min([last, *(paired[0][0] for paired in pairs.values() if paired)])))
        self.branches = Branches(group.run, starts)
        self.first_block = min(_first_block(site.part, site.layer) for site in sites)

    def rows(self, selected: Sequence[Site], others: Mapping[str, Sequence[Site]]) -> list[Json]:
        run, targets = self.group.run, self._targets(selected)
        unpatched = run.readout.log_probs(run.final)
        clean, corrupt = self.group.reordered(unpatched[::2], unpatched[1::2])
        scores = {"clean": clean, "corrupt": corrupt}

        taps, own = [], {}
        for tap, at in targets.items():
            capturing, own[tap] = self.branches.walk.capture([tap.path], at.nodes, tap.side)
            taps += capturing
        scores["unpatched"] = self._scores(taps)
        scores["identity"] = self._scores([self._hook(tap, at, own[tap][tap.path]) for tap, at in targets.items()])

        values = {tap: self.group.values(tap, at) for tap, at in targets.items()}
        patches = {tap: self._hook(tap, at, values[tap]) for tap, at in targets.items()}
        scores["together"], lengths = self._watched(targets, patches)
        differing = [tap for tap in targets if not torch.equal(values[tap], own[tap][tap.path])]
        if differing and not any(length.any() for length in lengths.values()):  # it would pass the identity check
            raise InvalidRun("The patches of the selected sites did not arrive.")
        norms = {"together": self._by_item(targets, lengths)}
        for name in NOISE:
            pushes = {tap: self._noise(name, tap, at, values[tap], lengths[tap]) for tap, at in targets.items()}
            scores[name], moved = self._watched(targets, pushes)
            norms[name] = self._by_item(targets, moved)

        for name, sites in {**{site.name: [site] for site in selected}, **others}.items():
            hooks = [self._hook(tap, at, self.group.values(tap, at)) for tap, at in self._targets(sites).items()]
            scores[name] = self._scores(hooks)
        return [
            {
                "log_probs": {name: pairs[item].tolist() for name, pairs in scores.items()},
                "norms": {name: float(each[item]) for name, each in norms.items()},
            }
            for item in range(len(self.group.items))
        ]

    def _targets(self, sites: Sequence[Site]) -> dict[Tap, _Targets]:
        by_tap: dict[Tap, list[tuple[int, int, Site]]] = {}
        for site in sites:
            wanted = [(item, item, site) for item in range(len(self.group.items))]
            by_tap.setdefault(self.patcher.tap(site), []).extend(wanted)
        found = {tap: self.group.targets(self.branches, wanted) for tap, wanted in by_tap.items()}
        return {tap: targets for tap, targets in found.items() if len(targets.nodes)}

    def _hook(self, tap: Tap, targets: _Targets, values: Tensor) -> Hook:
        return self.branches.replace(tap, targets.nodes, values, targets.heads, self.patcher.basis)

    def _scores(self, hooks: Sequence[Hook]) -> Array:
        return self.branches.log_probs(self.first_block, hooks)

    def _watched(self, targets: dict[Tap, _Targets], changes: dict[Tap, Hook]) -> tuple[Array, dict[Tap, Tensor]]:
        """The scores, and how far each hook moved its module's output at each target."""
        hooks: list[Hook] = []
        before, after = {}, {}
        for tap, at in targets.items():
            first, before[tap] = self.branches.walk.capture([tap.path], at.nodes)
            second, after[tap] = self.branches.walk.capture([tap.path], at.nodes)
            hooks += [*first, changes[tap], *second]
        scores = self._scores(hooks)
        moved = {tap: after[tap][tap.path].float() - before[tap][tap.path].float() for tap in targets}
        return scores, {tap: change.norm(dim=1) for tap, change in moved.items()}

    @cached_property
    def _tokens(self) -> dict[int, tuple[int, int]]:
        """By node: its item, and its index in the prompt. Only a branch's own nodes are ever looked up."""
        items = range(len(self.group.items))
        return {int(node): (item, index) for item in items for index, node in enumerate(self.branches.nodes(item))}

    def _by_item(self, targets: dict[Tap, _Targets], lengths: dict[Tap, Tensor]) -> Array:
        """The length of all of an item's changes, taken as one vector."""
        squares = np.zeros(len(self.group.items))
        for tap, at in targets.items():
            np.add.at(squares, [self._tokens[node][0] for node in at.nodes], lengths[tap].cpu().numpy() ** 2)
        return np.sqrt(squares)

    def _noise(self, name: str, tap: Tap, targets: _Targets, like: Tensor, lengths: Tensor) -> Hook:
        """A push as long as the patch's at each token. In place of heads' patch, it is one that they could write."""
        seeds = []
        for node in targets.nodes:
            item, index = self._tokens[node]
            seeds.append(f"{name} {self.group.items[item].item.id} {tap.path} {index}")
        drawn = np.concatenate([draw_normal(seed, 1, like.shape[1]) for seed in seeds])
        directions = torch.as_tensor(drawn, dtype=torch.float32, device=like.device)
        if targets.heads is not None:
            module = self.patcher.engine.modules[tap.path]
            write = module.forward
            inputs = (directions * by_column(targets.heads, like)).to(module.weight.device, like.dtype)
            directions = (write(inputs).float() - write(torch.zeros_like(inputs)).float()).to(like.device)
        pushes = torch.nn.functional.normalize(directions) * lengths[:, None]
        return self.branches.walk.add(tap.path, targets.nodes, pushes)
