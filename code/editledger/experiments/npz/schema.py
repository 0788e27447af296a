"""The tables of an NP/Z assay's entry.toml."""

from typing import Literal

from editledger.experiments.assay import AssayEntry, AssaySettings


class Assay(AssaySettings):
    kind: Literal["npz"]
    site: Literal["block", "attn", "mlp"] = "block"
    """What is patched: the block's output, its attention write or its MLP write."""
    seed: int = 0


class NpzEntry(AssayEntry):
    """A patching assay of the NP/Z garden path."""

    assay: Assay
