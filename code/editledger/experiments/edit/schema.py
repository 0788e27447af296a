"""The tables of an edit's entry.toml."""

from functools import reduce
from operator import or_
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    SerializeAsAny,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import CoreSchema

from editledger.errors import suggest
from editledger.recipes import recipe_named, recipe_names
from editledger.recipes.base import Recipe, Source
from editledger.schema.entry import Entry
from editledger.schema.fields import Material, Settings
from editledger.schema.search import SearchSettings
from editledger.schema.stage import Guardrail, Stage

TEXT = "text"
"""The guardrail that is always there."""
DRIFT = "drift"
"""The same text, for an entry on a champion, against the unedited base."""


class PretestSettings(Source):
    """Teacher-forced checks before the freeze. Transcripts and protocol default to the edit's."""

    text: Material | None = None
    """Ordinary text, on which drift is measured at every position."""
    compare: list[str] = []
    """Earlier entries to show at the same points."""
    controls: int = Field(3, ge=0)
    damaging_kl: float = Field(0.1, gt=0)
    damaging_flips: float = Field(0.1, gt=0, le=1)
    inert_kl: float = Field(0.001, gt=0)


class _Named(Settings):
    """An [edit] table, of which only the recipe's name is known so far."""

    model_config = ConfigDict(extra="ignore")
    recipe: str

    @field_validator("recipe")
    @classmethod
    def _exists(cls, name: str) -> str:
        if name not in recipe_names():
            raise ValueError(f"There is no recipe {name!r}. {suggest(name, recipe_names())}")
        return name


def _as_its_recipe(written: Any) -> Any:
    if isinstance(written, Recipe):
        return written
    return recipe_named(_Named.model_validate(written).recipe).model_validate(written)


class _AnyRecipe:
    """In the JSON Schema, [edit] is one of the recipes."""

    def __get_pydantic_json_schema__(self, _: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        union = reduce(or_, map(recipe_named, recipe_names()))
        return handler(TypeAdapter(union).core_schema)


class EditEntry(Entry):
    """A change to the weights, and the stages that judge it."""

    edit: Annotated[SerializeAsAny[Recipe], BeforeValidator(_as_its_recipe), _AnyRecipe()]
    pretest: PretestSettings | None = None
    search: SearchSettings | None = None
    stage: list[Stage] = []
    guardrail: list[Guardrail] = []

    @model_validator(mode="before")
    @classmethod
    def _under_the_policy(cls, written: Any, info: ValidationInfo) -> Any:
        """A frozen entry has no context, and has the policy's part written out."""
        return info.context.expanded(written) if info.context and isinstance(written, dict) else written

    @model_validator(mode="after")
    def _stages_fit(self) -> Self:
        if [stage.name for stage in self.stage] not in (["screen"], ["screen", "confirm"]):
            raise ValueError('An edit needs a [[stage]] named "screen", then at most one named "confirm".')
        built = self.edit.controls
        for stage in self.stage:
            run = built if stage.controls is None else stage.controls
            if run > built:
                raise ValueError(f"The {stage.name} runs {run} controls, but [edit] builds {built}.")
        return self

    @model_validator(mode="after")
    def _guardrails_named_apart(self) -> Self:
        names = [TEXT, DRIFT]
        for guardrail in self.guardrail:
            if guardrail.name in names:
                raise ValueError(f"There is a guardrail named {guardrail.name!r} already. Give this one another name.")
            names.append(guardrail.name)
        return self

    @property
    def parents(self) -> list[str]:
        return list(dict.fromkeys([*super().parents, *self.edit.parents]))

    @property
    def material_paths(self) -> list[str]:
        judged = [path for table in (*self.stage, *self.guardrail) for path in table.material_paths]
        return sorted({*super().material_paths, *judged})

    def stage_named(self, name: str) -> Stage:
        return next(stage for stage in self.stage if stage.name == name)

    def protocol_of(self, stage: Stage) -> str | None:
        return stage.protocol or (self.edit.protocol if isinstance(self.edit, Source) else None)
