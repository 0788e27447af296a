"""policy.toml: the operator's terms for a champion."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from editledger.errors import suggest
from editledger.schema.base import Base
from editledger.schema.fields import SHARED_CODE, Settings, Word
from editledger.schema.stage import Guardrail, Stage

_AUTHORS_OWN = ("name", "set", "controls", "by", "behaviours")
"""The keys of a stage that change what is reported, and not what is judged."""


def _as_list(written: Any) -> Any:
    return [written] if isinstance(written, str) else written


Names = Annotated[list[str], BeforeValidator(_as_list)]


class EvaluationSet(Stage):
    """A stage's settings under a name. `stage` says which stage may take it."""

    name: Literal["screen", "confirm"] = Field(alias="stage")
    private: bool = False
    """The site then holds none of its prompts, replies or transcripts."""


class ChampionTerms(Settings):
    """What an edit must pass to be promoted."""

    screen: Names = []
    confirm: Names = []
    """The sets that it may have taken. If left out, any tasks."""
    placebos: int = Field(19, ge=0, le=99)
    accept: list[Literal["confirmed", "improved"]] = Field(["confirmed"], min_length=1)
    allow: list[Literal["reused", "imported"]] = []
    """`imported` is needed only for a set that can run here."""


class QueueSettings(Settings):
    batch: int = Field(8, ge=1, le=256)
    """The most entries that share one batch's references."""
    promote: bool = False


class Policy(Settings):
    """Evaluation sets, guardrails, what a champion must pass, and how the queue runs."""

    base: dict[str, JsonValue] = {}
    """Keys of [base] that a champion must have."""
    set: dict[Word, EvaluationSet] = {}
    guardrail: list[Guardrail] = []
    champion: ChampionTerms = ChampionTerms()
    queue: QueueSettings = QueueSettings()

    @field_validator("base")
    @classmethod
    def _as_an_entry_has_them(cls, written: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if "generation" in written:
            raise ValueError("The generation moves with each champion. Remove it.")
        return Base.model_validate({"model": "any"} | written).model_dump(mode="json", include={*written})

    @model_validator(mode="after")
    def _sets_fit(self) -> Self:
        for stage, names in (("screen", self.champion.screen), ("confirm", self.champion.confirm)):
            known = [name for name, own in self.set.items() if own.name == stage]
            for name in names:
                if name not in known:
                    raise ValueError(f"[champion] names {name!r}, which is no {stage} set. {suggest(name, known)}")
        for table in (*self.set.values(), *self.guardrail):
            if table.set:
                raise ValueError("`set` is for an entry's [[stage]]. Remove it from the policy.")
            if table.scorer_function and not table.scorer.startswith(SHARED_CODE):
                raise ValueError(f"The scorer {table.scorer} is every entry's. Keep it in {SHARED_CODE} and say so.")
        return self

    def expanded(self, entry: dict[str, Any]) -> dict[str, Any]:
        """An edit's entry.toml, with the sets that it names written out, and with the policy's guardrails."""
        stages, guardrails = entry.get("stage"), entry.get("guardrail", [])
        if not (isinstance(stages, list) and isinstance(guardrails, list)):
            return entry
        ours = [guardrail.model_dump(exclude_unset=True) for guardrail in self.guardrail]
        return entry | {"stage": list(map(self._stage, stages)), "guardrail": [*guardrails, *ours]}

    def _stage(self, written: Any) -> Any:
        if not (isinstance(written, dict) and "set" in written):
            return written
        name = str(written["set"])
        if name not in self.set:
            raise ValueError(f"policy.toml has no set {name!r}. {suggest(name, self.set)}")
        own = self.set[name]
        if written.get("name", own.name) != own.name:
            raise ValueError(f"The set {name} is for a {own.name} stage.")
        stray = [key for key in written if key not in _AUTHORS_OWN]
        if stray:
            raise ValueError(f"`{stray[0]}` is for policy.toml to set, in a stage that takes {name}. Remove it.")
        settings = own.model_dump(exclude_unset=True, exclude={"private"})
        if own.name == "confirm":
            settings.setdefault("placebos", self.champion.placebos)
        behaviours = written.get("behaviours", {})
        if isinstance(behaviours, dict):
            metric = own.metric or "loss"  # no behaviour can be named `solved`, the other default
            if metric in behaviours:
                raise ValueError(f"{metric!r} is the metric of {name}. Give the behaviour another name.")
            behaviours = behaviours | settings.get("behaviours", {})
        return settings | written | {"behaviours": behaviours}
