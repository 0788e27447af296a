"""The places that can be patched, and which of them may be selected."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from editledger.experiments.patching.schema import Part, Patching


class Site(NamedTuple):
    """One cell of a map. It is written as head.9.9 or mlp.3, and with a position as block.7@12 or block.7@subject."""

    part: Part
    layer: int
    head: int | None = None
    position: str = ""
    """A token's index or a span's name. Empty where the sweep has only one: the last token, or all at once."""

    @classmethod
    def named(cls, name: str) -> "Site":
        place, _, position = name.partition("@")
        part, *numbers = place.split(".")
        return cls(cast(Part, part), int(numbers[0]), int(numbers[1]) if part == "head" else None, position)

    @property
    def component(self) -> str:
        """Its name without the position."""
        return f"{self.part}.{self.layer}" if self.head is None else f"{self.part}.{self.layer}.{self.head}"

    @property
    def name(self) -> str:
        return f"{self.component}@{self.position}" if self.position else self.component


def candidates(assay: Patching, sites: Sequence[Site]) -> list[Site]:
    """The last block is none, since its output is the readout's input."""
    last = max(site.layer for site in sites)
    selectable = assay.selectable
    return [site for site in sites if site.part in selectable and (site.part, site.layer) != ("block", last)]
