"""The [[stage]] table: tasks, arms, rule, and where the arms run."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_serializer, model_validator

from editledger.schema.arms import Arm, arms_of, numbered
from editledger.schema.fields import SHARED_CODE, Inside, Material, Settings, Word, written_as
from editledger.schema.server import Server
from editledger.schema.tasks import TaskSettings


class Behaviour(Settings):
    """How a per-task number is summed up over an arm."""

    aggregate: Literal["sum", "mean", "median", "count"] = "mean"
    column: str | None = None
    """An outcome column, or a count of the protocol. The behaviour's own name if left out."""
    over: float = 0
    """For `count`: tasks whose value is above this."""


def _behaviour(written: Any) -> Any:
    return {"aggregate": written} if isinstance(written, str) else written


class Harness(Settings):
    """The user's own command, run once for each arm and shard."""

    command: list[str] = Field(min_length=1)
    """May hold {ids}, {tasks}, {out}, {arm}, {adapter}, {base}, {server}, {model}, {extra_body}, {seed} and {run}."""
    files: list[Inside] = []
    """Files that it reads, beside those that the command names. They are hashed, and sent to workers."""
    outcomes: Inside = "**/*"
    """Which of the files that it leaves in {out} hold the outcomes."""
    transcripts: Inside | None = None
    """Which of them hold transcripts, to be kept with the run."""
    timeout: float = Field(3600, gt=0)
    """Seconds for one shard."""
    metric: str | None = None
    filter: str | None = None

    @field_serializer("command", when_used="json")
    def _shareable(self, command: list[str]) -> list[str]:
        """Only entry.toml may hold an address or an absolute path. The record has a path's last part."""
        address, folders = r"\w+://[^\s,'\"]+", r"(?<![^\s=,'\"])(\w:|~)?[/\\][^=,'\"{>|;&]*[/\\]"
        return [re.sub(folders, "", re.sub(address, "<address>", word)) for word in command]


def usually_better(metric: str) -> Literal["higher", "lower"]:
    costs = re.fullmatch(r"tokens|errors|cap_hit|bits_per_byte|(\w+_)?(loss|perplexity)", metric)
    return "lower" if costs else "higher"


class JudgedTasks(TaskSettings):
    """Tasks, with the one number for each by which they are judged."""

    set: str | None = None
    """The name under which policy.toml gives these tasks, and all that is said of them."""
    metric: str | None = Field(None, min_length=1)
    """solved, or any behaviour. If left out, solved; for tasks that are texts, loss."""
    better: Literal["higher", "lower"] | None = None
    """If left out, lower for a loss, a perplexity, tokens, errors and cap hits, and otherwise higher."""

    @property
    def scorer_function(self) -> str | None:
        """The author's own scorer, if it is one."""
        return self.scorer if ":" in self.scorer else None

    @property
    def material_paths(self) -> list[str]:
        shared = [self.scorer.partition(":")[0]] if self.scorer.startswith(SHARED_CODE) else []
        return [*super().material_paths, *shared]


class Guardrail(JudgedTasks):
    """Tasks or a text on which the edit must not be worse than the references by more than a margin."""

    shape_of_facts = "neighbours"

    name: Annotated[str, written_as(r"[\w-]+", "a name of letters, digits, dashes and underscores")]
    tasks: Material | None = None
    text: Material | None = None
    margin: float = Field(0.05, ge=1e-4)
    """The mean loss a task that is tolerated, in the metric's unit. For a text, a share of its perplexity."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.set:
            raise ValueError("`set` is for a [[stage]]. The policy's guardrails apply without being named.")
        if bool(self.tasks) == bool(self.text):
            raise ValueError("A guardrail has either `tasks` or `text`.")
        if self.text and (self.metric not in (None, "loss") or self.better == "higher"):
            raise ValueError("A text is judged by its perplexity. Remove `metric` and `better`.")
        if self.samples > 1 and not self.temperature:
            raise ValueError("Greedy samples would all be the same. Set `temperature`, or drop `samples`.")
        return self


class Stage(JudgedTasks):
    """One test of an edit against its references: a screen or a confirmation."""

    name: Literal["screen", "confirm"]
    tasks: Material
    references: Literal[1, 2] = 2
    controls: int | None = Field(None, ge=0)
    """How many run. If left out, the first three."""
    shard_size: int | None = Field(None, ge=1)
    """Tasks that run, are saved and resume together: 60 if left out, or 250 choice tasks."""

    protocol: Material | None = None
    """Holds the patterns counted in replies. The edit's protocol if left out."""
    behaviours: dict[
        Word, Annotated[Behaviour, BeforeValidator(_behaviour, json_schema_input_type=str | Behaviour)]
    ] = {}

    by: list[Annotated[str, Field(min_length=1)]] | None = None
    """Task columns to break the gain down by. If left out, those with few values."""
    placebos: int | None = Field(None, ge=0, le=99)
    """Confirmation: how many the edit must beat. 19 if left out, and fewer can earn no more than `improved`."""
    advance: float | None = Field(None, gt=0)
    """Screen: the gain that advances. 3 sqrt(n / 120) if left out."""
    harm: float | None = Field(None, lt=0)
    """Screen: the gain that is harmful. -6 sqrt(n / 120) if left out."""

    alpha: float = Field(0.05, ge=1e-4, le=0.05)
    """Confirmation: the one-sided error rate."""
    limit: int | None = Field(None, ge=1)
    """Confirmation: the most tasks to draw. If left out, 960 or the whole pool. Half must be fresh."""
    reuse: bool = False
    """Confirmation: also draw tasks that are no longer fresh. The verdict carries the label."""

    server: Server | None = None
    harness: Harness | None = None

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.samples > 1 and self.temperature == 0 and not self.harness:
            raise ValueError("Greedy samples would all be the same. Set `temperature`, or drop `samples`.")
        other = {"screen": ("limit", "reuse", "placebos"), "confirm": ("advance", "harm")}[self.name]
        stray = [key for key in other if getattr(self, key)]
        if stray:
            raise ValueError(f"`{stray[0]}` has no meaning in a {self.name} stage. Remove it.")
        taken = {"solved", "gain"} & self.behaviours.keys()
        if taken:
            raise ValueError(f"{min(taken)!r} is a measure already. Give the behaviour another name.")
        return self

    @property
    def arms(self) -> list[Arm]:
        """Those that meet every task. Placebos join only once they are needed."""
        return arms_of(self.references, self.controls or 0)

    @property
    def placebo_arms(self) -> list[Arm]:
        return numbered("placebo", self.placebos or 0)
