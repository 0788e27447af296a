"""A patching assay from its files to its rows."""

from functools import cached_property, partial

from editledger.errors import BadInput
from editledger.experiments.experiment import Experiment
from editledger.experiments.patching.alignment import Aligned, align, positions_in_turn, sites_of
from editledger.experiments.patching.judgement import random_sets, select, shares
from editledger.experiments.patching.patches import Patcher
from editledger.experiments.patching.schema import PatchingEntry
from editledger.experiments.patching.sites import Site, candidates
from editledger.experiments.patching.subspace import read_basis
from editledger.formats.content import fingerprint
from editledger.formats.patching_items import read_items
from editledger.models.skeleton import model_config
from editledger.record.files import Json

MOST_SITES = 50_000
MOST_PATCHES = 10_000_000
"""Sites times development items. Each leaves a number in the ledger."""


class PatchingProcedure:
    """Making one checks the materials against the base's tokenizer and shape. The model is loaded only to run it."""

    def __init__(self, experiment: Experiment[PatchingEntry]) -> None:
        self._experiment, self._assay = experiment, experiment.entry.assay
        assay = self._assay
        self._items = align(experiment.tokens, read_items(experiment.material(assay.materials)), assay)
        self._dev = self._of("dev")
        self.sites = sites_of(experiment.checkpoint, assay, self._dev[0])
        if len(self.sites) > MOST_SITES or len(self.sites) * len(self._dev) > MOST_PATCHES:
            raise BadInput(
                f"The sweep has {len(self.sites):,} sites for each of {len(self._dev):,} development items. The limits "
                f"are {MOST_SITES:,} sites and {MOST_PATCHES:,} patches. Mark spans, or take fewer `sites` or items."
            )
        available = len(candidates(assay, self.sites))
        if assay.select > available:
            raise BadInput(f"`select` is {assay.select}, but there are {available} sites to select from. Lower it.")
        self._basis = None
        if assay.subspace:
            width = model_config(experiment.checkpoint).get_text_config().hidden_size
            self._basis = read_basis(experiment.material(assay.subspace), assay.subspace, width)

    def remarks(self) -> list[str]:
        assay, remarks = self._assay, []
        if assay.ablates:
            return []
        if assay.sites == ["block"] and assay.positions_of("block") == "all" and not assay.subspace:
            remarks.append("A block's whole output at all positions carries the whole gap, at any layer.")
        uneven = sum(map(_has_uneven_span, self._items))
        if uneven:
            remarks.append(
                f"In {uneven} of {len(self._items)} items a span has more tokens in one prompt than in the other. "
                "Its tokens are paired from the end, and the rest are not patched."
            )
        return remarks

    def select(self) -> tuple[list[str], list[Json]]:
        tell = partial(self._experiment.runtime.tell, f"Sweeping the sites of {self._experiment.name}")
        margins = self._patcher.sweep(self.sites, tell)
        rows = [_about(item) | own for item, own in zip(self._dev, margins, strict=True)]
        rows[0]["tokens"] = self._axis(self._dev[0])
        return [site.name for site in select(self._assay, shares(self._assay, rows))], rows

    def evaluate(self, split: str, selected: list[str], sweep: list[Json]) -> list[Json]:
        items, sites = self._of(split), list(map(Site.named, selected))
        others = random_sets(self._assay, shares(self._assay, sweep), sites)
        tell = partial(self._experiment.runtime.tell, f"Patching the {split} items of {self._experiment.name}")
        scores = self._patcher.evaluate(items, sites, others, tell)
        return [_about(item) | {"text": _text(item)} | own for item, own in zip(items, scores, strict=True)]

    @cached_property
    def _patcher(self) -> Patcher:
        return Patcher(self._experiment.engine, self._assay, self._dev, self._basis)

    def _of(self, split: str) -> list[Aligned]:
        return [aligned for aligned in self._items if aligned.item.split == split]

    def _axis(self, example: Aligned) -> dict[str, list[str]]:
        """For each position that is swept in turn, what stands there in one item's clean and corrupt prompt."""
        axis = {}
        for part in self._assay.sites:
            for position in filter(None, positions_in_turn(self._assay, part, example)):
                sides = example.clean, example.corrupt
                ids = [[side.question.prompt[index] for index in side.positions[position]] for side in sides]
                axis[position] = [self._experiment.tokens.decode(own) for own in ids]
        return axis


def _has_uneven_span(item: Aligned) -> bool:
    spans = item.item.clean.spans.keys() & item.clean.positions.keys()
    return any(len(item.clean.positions[name]) != len(item.corrupt.positions[name]) for name in spans)


def _about(aligned: Aligned) -> Json:
    """Intervals resample units. Copies of an item are one unit, whatever their ids."""
    item = aligned.item
    unit = f"group {item.group}" if item.group else fingerprint(_text(aligned))
    return {"item": item.id, "split": item.split, "unit": unit}


def _text(aligned: Aligned) -> Json:
    item = aligned.item
    return {"clean": item.clean.text, "corrupt": item.corrupt.text, "answer": item.answer, "foil": item.foil}
