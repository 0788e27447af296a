"""The whole of entry.toml."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictFloat, model_validator

from editledger.schema.base import Base
from editledger.schema.fields import Material, Settings
from editledger.schema.recipes import Contrast, Custom, Edit, Source
from editledger.schema.stages import Stage


class Assay(Settings):
    kind: Literal["npz"]
    materials: Material
    site: Literal["block", "attn", "mlp"] = "block"
    """What is patched: the block's output, its attention write or its MLP write."""
    seed: int = 0


class Pretest(Source):
    """Teacher-forced checks before the freeze. Transcripts and protocol default to the edit's."""

    text: Material | None = None
    """Ordinary text, on which drift is measured at every position."""
    compare: list[str] = []
    """Earlier entries to show at the same points."""
    controls: int = Field(3, ge=0)
    damaging_kl: float = Field(0.1, gt=0)
    damaging_flips: float = Field(0.1, gt=0, le=1)
    inert_kl: float = Field(0.001, gt=0)


class Prediction(Settings):
    measure: str
    low: StrictFloat | None = None
    high: StrictFloat | None = None
    versus: str | None = None
    """Take the measure relative to "references", or to the same measure of the entry so named."""
    change: Literal["difference", "fraction"] = "difference"
    """With `versus`: a - b, or (a - b) / |b|."""
    falsifier: str | None = None
    """Names what the hypothesis loses if this prediction misses."""

    @model_validator(mode="after")
    def _has_range(self) -> Self:
        if self.low is None and self.high is None:
            raise ValueError("A prediction needs `low`, `high` or both.")
        if self.low is not None and self.high is not None and self.low > self.high:
            raise ValueError(f"`low` ({self.low}) is above `high` ({self.high}). Swap them.")
        if self.change == "fraction" and not self.versus:
            raise ValueError("A fraction needs `versus`, to say what it is a fraction of.")
        return self


class Entry(Settings):
    title: str = Field(min_length=1)
    author: str = Field(min_length=1)
    hypothesis: str = Field(min_length=1)
    """Markdown."""
    builds_on: list[str] = []
    base: Base
    assay: Assay | None = None
    edit: Annotated[Edit, Field(discriminator="recipe")] | None = None
    pretest: Pretest | None = None
    stage: list[Stage] = []
    prediction: list[Prediction] = []

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if bool(self.assay) == bool(self.edit):
            raise ValueError("An entry has either [assay] or [edit].")
        if self.assay and (self.stage or self.pretest or self.base.generation):
            raise ValueError("An assay runs on the unedited base, with no [[stage]] or [pretest].")
        if self.edit and [stage.name for stage in self.stage] not in (["screen"], ["screen", "confirm"]):
            raise ValueError('An edit needs a [[stage]] named "screen", then at most one named "confirm".')
        built = self.edit.controls if self.edit else 0
        for stage in self.stage:
            run = built if stage.controls is None else stage.controls
            if run > built:
                raise ValueError(f"The {stage.name} runs {run} controls, but [edit] builds {built}.")
            if stage.name == "confirm" and run < 2:
                raise ValueError("A confirmation needs at least two controls, to measure their spread.")
        return self

    @property
    def parents(self) -> list[str]:
        """The entries that this one builds on, declared or implied by its recipe."""
        assay = [self.edit.assay] if isinstance(self.edit, Contrast) and self.edit.assay else []
        return list(dict.fromkeys([*self.builds_on, *assay]))

    @property
    def materials(self) -> list[str]:
        return materials_of(self.assay, self.edit, self.pretest, *self.stage)

    def stage_named(self, name: str) -> Stage:
        return next(stage for stage in self.stage if stage.name == name)

    def protocol_of(self, stage: Stage) -> str | None:
        return stage.protocol or (self.edit.protocol if isinstance(self.edit, Source) else None)


def materials_of(*tables: Settings | None) -> list[str]:
    paths: set[str] = set()
    for table in tables:
        if isinstance(table, Assay):
            paths.add(table.materials)
        if isinstance(table, Custom):
            paths.update(table.materials.values())
        keys = ("tasks", "transcripts", "protocol", "pairs", "text")
        paths.update(path for key in keys if (path := getattr(table, key, None)))
    return sorted(paths)
