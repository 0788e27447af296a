"""What a recipe is. Its options are the keys of [edit], and its file is found by its name.

Reading an entry imports its recipe, and must not import torch. So a recipe imports what it fits with inside `fit`.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from editledger.schema.dose import Dose
from editledger.schema.fields import Layers, Material, Settings

if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path

    from editledger.adapters.build import Arms
    from editledger.adapters.directions import Solution
    from editledger.adapters.factors import Adapter
    from editledger.adapters.placebos import Draw, Shapes
    from editledger.fitting.study import Fit, Study
    from editledger.formats.pairs import Pair
    from editledger.models.checkpoint import Checkpoint
    from editledger.models.tokens import Ids
    from editledger.record.workspace import Workspace


class Recipe(Dose):
    """A way to an edit."""

    recipe: str
    description: ClassVar[str]
    """One sentence for the page, on what the edit does to its matrices."""

    @property
    def parents(self) -> list[str]:
        """The entries whose findings it uses."""
        return []

    @property
    def functions(self) -> list[str]:
        """The author's own code that it runs, as in recipe.py:fit."""
        return []


class Given(Recipe):
    """A recipe whose update was made elsewhere, and needs no fit."""

    @abstractmethod
    def sources(self, workspace: Workspace) -> list[str]:
        """The files that hold the update. They are pinned by hash and not copied."""

    @abstractmethod
    def update(self, workspace: Workspace, checkpoint: Checkpoint) -> Adapter: ...


class Fitted(Recipe):
    """A recipe that may run the model, once. The build reads only what it leaves."""

    def check(self, checkpoint: Checkpoint) -> list[str]:
        """Refuse, before the slow steps, what this base cannot have. Returns remarks for the freeze."""
        return []

    def check_files(self, material: Callable[[str], Path]) -> None:
        """Refuse a file that the stages may also read, before they misread it as something else."""

    @abstractmethod
    def fit(self, study: Study) -> Fit: ...


class Factored(Fitted):
    """A recipe whose fit leaves tensors in place of directions. Its update is built like a given one."""

    @abstractmethod
    def update(self, solution: Solution, checkpoint: Checkpoint) -> Adapter:
        """Exact, and with no torch."""


class WithPlacebos(Fitted):
    """A recipe that knows better than random mixes of writes what looks like its edit. No author's code is one."""

    def placebo_shapes(self, study: Study, solution: Solution, inputs: list[Ids], seed: str) -> Shapes:
        """What the placebos need of the model, on inputs that no stage uses. It is stored, so keep it small."""
        return {}

    @abstractmethod
    def placebos(self, draw: Draw) -> Arms:
        """Exact, and with no torch. Each is then scaled as a whole to the edit's dose."""


class OnWriters(Fitted):
    """A recipe that finds directions for the writers of chosen layers."""

    layers: Layers | None = None
    """Counted from 0, as "10-59". Every layer if left out."""
    writers: list[Literal["attn", "mlp", "experts"]] = Field(["attn", "mlp"], min_length=1)
    envelope: list[tuple[int, Annotated[float, Field(ge=0)]]] = []
    """(layer, share) knots, joined by straight lines and level beyond the ends. Flat if left out."""

    def check(self, checkpoint: Checkpoint) -> list[str]:
        _, left_out = checkpoint.writers(self.layers or range(checkpoint.layers), self.writers)
        return left_out


class Contrasted(Fitted):
    """A recipe that sets two sets of prompts against each other, at their last token."""

    pairs: Material | None = None
    """With the columns `positive` and `negative`."""
    positive: Material | None = None
    """Prompts that show the behaviour."""
    negative: Material | None = None
    """Prompts that do not."""
    assay: str | None = None
    """A finished assay, whose development items are the pairs."""
    chat: bool = True
    """Wrap prompts in the chat template, where the base has one. An assay's are always raw text."""

    @model_validator(mode="after")
    def _one_contrast(self) -> Self:
        if bool(self.positive) != bool(self.negative):
            raise ValueError("Give both `positive` and `negative`.")
        if sum(map(bool, (self.pairs, self.positive, self.assay))) > 1:
            raise ValueError("Give only one of `pairs`, `positive` with `negative`, and `assay`.")
        return self

    @property
    def has_prompts(self) -> bool:
        return bool(self.pairs or self.positive or self.assay)

    @property
    def parents(self) -> list[str]:
        return [self.assay] if self.assay else []

    def pairs_by_split(self, study: Study) -> dict[str, list[Pair]]:
        if self.assay:
            return {"fit": study.assay(self.assay, needs_layers=False).pairs, "check": []}
        return study.pairs(self.pairs or "")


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


class FromTranscripts(OnWriters, Source):
    """A recipe that reads a protocol's positions in transcripts."""

    @model_validator(mode="after")
    def _has_source(self) -> Self:
        if not (self.protocol and (self.transcripts or self.tasks)):
            raise ValueError("This recipe needs a `protocol`, and `transcripts` or `tasks`.")
        return self
