"""The tables of a patching assay's entry.toml."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from editledger.experiments.assay import AssayEntry, AssaySettings
from editledger.schema.fields import Material

Part = Literal["block", "attn", "mlp", "head"]
Positions = Literal["last", "all", "each", "spans"]


def _listed(written: Any) -> Any:
    return [written] if isinstance(written, str) else written


class Patching(AssaySettings):
    """What is patched, where, and with what."""

    kind: Literal["patching"]
    sites: Annotated[list[Part], Field(min_length=1), BeforeValidator(_listed)] = ["head"]
    """A block's output, its attention or MLP write, or each of its heads."""
    positions: Positions | dict[Part, Positions] = "all"
    """The last token, all at once, each in turn, or each marked span in turn. A table gives one for each of `sites`."""
    intervention: Literal["clean-into-corrupt", "corrupt-into-clean", "mean", "zero"] = "clean-into-corrupt"
    """The last two ablate the clean run."""
    select: int = Field(3, ge=1)
    """How many sites go on to the test items."""
    subspace: Material | None = None
    """A safetensors file of directions in the residual stream. A patch changes nothing outside their span."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if len(set(self.sites)) < len(self.sites):
            raise ValueError("`sites` names one kind twice. Remove one.")
        if isinstance(self.positions, dict) and set(self.positions) != set(self.sites):
            raise ValueError(f"A table of `positions` needs one key for each of `sites`: {', '.join(self.sites)}.")
        return self

    def positions_of(self, part: Part) -> Positions:
        return self.positions[part] if isinstance(self.positions, dict) else self.positions

    @property
    def ablates(self) -> bool:
        return self.intervention in ("mean", "zero")

    @property
    def restores(self) -> bool:
        """Whether the corrupt run is the one that is patched."""
        return self.intervention == "clean-into-corrupt"

    @property
    def selectable(self) -> list[Part]:
        """A block holds its writes, and attention its heads. The whole would always beat its parts."""
        wholes = {"attn"} if "head" in self.sites else set()
        if len(self.sites) > 1:
            wholes.add("block")
        return [part for part in self.sites if part not in wholes]


class PatchingEntry(AssayEntry):
    """Activation patching between clean and corrupt prompts."""

    assay: Patching
