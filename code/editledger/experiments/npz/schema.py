"""The tables of an NP/Z assay's entry.toml."""

from typing import Literal, Self

from pydantic import model_validator

from editledger.schema.entry import Entry
from editledger.schema.fields import Material, Settings


class Assay(Settings):
    kind: Literal["npz"]
    materials: Material
    site: Literal["block", "attn", "mlp"] = "block"
    """What is patched: the block's output, its attention write or its MLP write."""
    seed: int = 0


class NpzEntry(Entry):
    """A patching assay of the NP/Z garden path."""

    assay: Assay

    @model_validator(mode="after")
    def _on_the_base(self) -> Self:
        if self.base.generation:
            raise ValueError("An assay runs on the unedited base. Remove `generation`.")
        return self
