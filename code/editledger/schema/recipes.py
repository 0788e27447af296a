"""The [edit] table: one shape for each recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from editledger.schema.fields import Fraction, Function, Layers, Material, Settings

WRITERS = ("attn", "mlp")


class Dose(Settings):
    """How much of the recipe's update to apply. The build reads this; the fit does not."""

    size: Fraction | None = None
    """|dW| / |W| over every linear matrix of the decoder's blocks, as 0.0048 or "0.48%"."""
    largest: Fraction | None = None
    """Instead of `size`: the largest |dW| / |W| of one matrix."""
    gain: float = 1.0
    """Multiplies the update; negative ablates. Beside `size` or `largest`, only its sign counts."""
    controls: int = Field(7, ge=0, le=32)
    control_seed: int = Field(0, ge=0)
    """Control k draws from control_seed + 100 * layer + module + 1,000,000 * (k - 1)."""

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.size is not None and self.largest is not None:
            raise ValueError("Give `size` or `largest`, not both.")
        return self


class Source(Settings):
    """Transcripts to read, or tasks from which the base writes them."""

    transcripts: Material | None = None
    tasks: Material | None = None
    max_tokens: int = Field(64, ge=1)
    """The budget of a reply that the base writes from `tasks`."""
    protocol: Material | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.transcripts and self.tasks:
            raise ValueError("Give `transcripts` or `tasks`, not both.")
        return self


class Placed(Dose):
    layers: Layers | None = None
    """Counted from 0, as "10-59". Every layer if left out."""
    writers: list[Literal["attn", "mlp"]] = Field(["attn", "mlp"], min_length=1)
    envelope: list[tuple[int, Annotated[float, Field(ge=0)]]] = []
    """(layer, share) knots, joined by straight lines and level beyond the ends. Flat if left out."""


class FromTranscripts(Placed, Source):
    @model_validator(mode="after")
    def _has_source(self) -> Self:
        if not (self.protocol and (self.transcripts or self.tasks)):
            raise ValueError("This recipe needs a `protocol`, and `transcripts` or `tasks`.")
        return self


class WriterSubspace(FromTranscripts):
    recipe: Literal["writer-subspace"]
    rank: int = Field(4, ge=1)
    guard: dict[str, Annotated[int, Field(ge=1)] | Literal["mean"]] = {}
    """Kinds to preserve, each by so many top directions or by its mean."""
    guard_common: bool = True
    """Also preserve what target and foil both write."""
    floor: float = Field(0.03, ge=0, le=1)
    """The least spectral weight."""


class KeyedWrite(FromTranscripts):
    recipe: Literal["keyed-write"]
    keys: list[str] = []
    """Kinds at which the key should fire. The protocol's target and foil if left out."""
    ridge: float = Field(1.0, gt=0)
    """The penalty, as a multiple of an input's median squared norm."""


class Contrast(Placed):
    recipe: Literal["contrast"]
    pairs: Material | None = None
    assay: str | None = None
    """A finished assay, whose development families are the pairs and whose block is the default layer."""
    rank: int = Field(1, ge=1)
    chat: bool = False
    """Wrap each prompt in the chat template."""

    @model_validator(mode="after")
    def _has_pairs(self) -> Self:
        if bool(self.pairs) == bool(self.assay):
            raise ValueError("Give one of `pairs` and `assay`.")
        return self


class Imported(Dose):
    recipe: Literal["adapter"]
    adapter: Material
    """A PEFT LoRA folder. It is pinned by hash and not copied."""


class Custom(Placed, Source):
    recipe: Literal["custom"]
    function: Function = "recipe.py:fit"
    materials: dict[str, Material] = {}
    """Further files that the function reads, frozen with the entry."""
    options: dict[str, Any] = {}


Edit = WriterSubspace | KeyedWrite | Contrast | Imported | Custom
