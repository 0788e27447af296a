"""Field types that several tables of an entry share."""

import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PlainSerializer,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from editledger.errors import suggest

MOST_LAYERS = 4096
_PLAUSIBLE = 0.25
"""A larger size is more likely a percentage that lost its sign."""


class MaterialPath(str):
    """A file that is frozen with the entry. A field of this type needs no registering."""

    __slots__ = ()


class Settings(BaseModel):
    """A table of a TOML file."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="wrap")
    @classmethod
    def _with_known_keys(cls, written: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Only the table knows its keys, so it adds them to a complaint about one."""
        try:
            return validate(written)
        except ValidationError as error:
            details: list[Any] = []
            for found in error.errors():
                context = found.get("ctx", {})
                if len(found["loc"]) == 1:
                    context = {"known": list(cls.model_fields)} | context
                kind: Any = found["type"]
                details.append(found | {"type": PydanticCustomError(kind, found["msg"], context)})
            raise ValidationError.from_exception_data(cls.__name__, details) from None

    @property
    def material_paths(self) -> list[str]:
        """Every material that this table or one inside it names."""
        return sorted(set(_materials_in(self)))


def _materials_in(value: object) -> Iterator[str]:
    if isinstance(value, MaterialPath):
        yield str(value)
    elif isinstance(value, Settings):
        yield from _materials_in(vars(value))
    elif isinstance(value, dict):
        yield from _materials_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _materials_in(item)


def _layers(written: Any) -> Any:
    if isinstance(written, int):
        return [written]
    if not isinstance(written, str):
        return written
    layers: set[int] = set()
    for part in written.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < MOST_LAYERS:
            raise ValueError(f'{written!r} is no range of layers. Write it as "10-59" or "3, 7-9".')
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(layers)


def _fraction(written: Any) -> Any:
    if isinstance(written, str) and written.strip().endswith("%"):
        if not re.fullmatch(r"\d*\.?\d+", number := written.strip().removesuffix("%").strip()):
            raise ValueError(f'{written!r} is no percentage. Write it as "0.48%".')
        return float(f"{number}e-2")
    if isinstance(written, int | float) and written > _PLAUSIBLE:
        raise ValueError(f'{written} would be {written:.0%}. Write "{written}%" or "{written:.0%}".')
    return written


def _as_written(fraction: float) -> float | str:
    return f"{Decimal(repr(fraction)).scaleb(2):f}%" if fraction > _PLAUSIBLE else fraction


def _inside(path: str) -> str:
    path = path.replace("\\", "/")
    if re.match(r"/|~|\w:", path) or ".." in path.split("/"):
        raise ValueError("A path must lie inside the workspace and start from its root, as materials/x does.")
    return path


def written_as(pattern: str, wanted: str, choices: Collection[str] = ()) -> AfterValidator:
    def check(text: str) -> str:
        if text not in choices and not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {wanted}. {suggest(text, choices) if choices else ''}".strip())
        return text

    return AfterValidator(check)


FUNCTION = r"\w+\.py:\w+"
SHARED_CODE = "materials/"
"""A scorer that is named from here is a material, which entries can share."""
Layers = Annotated[
    list[Annotated[int, Field(ge=0)]],
    Field(min_length=1),
    BeforeValidator(_layers, json_schema_input_type=str | int | list[int]),
]
Fraction = Annotated[
    float, Field(ge=0), BeforeValidator(_fraction, json_schema_input_type=str | float), PlainSerializer(_as_written)
]
Inside = Annotated[str, Field(min_length=1), AfterValidator(_inside)]
Material = Annotated[Inside, AfterValidator(MaterialPath)]
Function = Annotated[str, written_as(FUNCTION, "a file in the entry's folder and a function in it, as recipe.py:fit")]
Word = Annotated[str, written_as(r"[\w+<>=:-]+", "a name of letters, digits, dashes and underscores")]
