"""The tables that events hold. They are plain dictionaries, as `--json` shows them."""

from typing import Any, NotRequired, TypedDict


class Amplified(TypedDict):
    by: int
    shift: float
    noise: float


class Movement(TypedDict):
    """How far an arm moves the probe's log-probabilities, and how far repeats differ, in nats."""

    shift: float
    noise: float
    amplified: NotRequired[Amplified]


Proof = dict[str, Movement]
"""Of liveness, by arm."""


Number = int | float
"""A count stays a whole number."""


class StoredMeasure(TypedDict):
    value: Number
    low: Number | None
    high: Number | None


class FrozenBase(TypedDict):
    sha256: str
    tensors: str
    """The snapshot that lists each tensor's hash."""
    absolute: bool
    """entry.toml names the model by an absolute path, of which the record has only the last part."""


class BuiltArm(TypedDict):
    """The checker's figures for one adapter, and its hashes."""

    matrices: int
    changed: int
    rank: int
    size: float
    largest: float
    change: list[float]
    """|dW| / |W| of each matrix."""
    others: NotRequired[dict[str, float]]
    """The same for a whole model's embeddings, norms, biases and so on."""
    line: str
    folder: str
    files: dict[str, str]
    sha256: str
    tensors: list[str]
    """The start of each matrix's hash, so that a failed rebuild can name the matrix."""


class NearDuplicate(TypedDict):
    entry: str
    cosine: float
    verdict: str | None


class ChampionOverlap(TypedDict):
    cosine: float
    dose: float
    """Of the two stacked, along the champion's direction, as a multiple of the champion's."""


class SequentialTest(TypedDict):
    alpha: float
    success: list[float]
    """For each look, the z at or above which the edit beats the references."""
    futility: list[float]


class FrozenGuardrail(TypedDict):
    tasks: str
    """A snapshot. A text is kept as the tasks into which it was cut."""
    plan: str
    """A snapshot of its tasks' ids and shards."""
    arms: list[str]
    outside: bool
    """Its tasks are only ids, so a harness must run them."""


class SearchTrial(TypedDict):
    """One setting that a search tried. A figure is None where it was not measured."""

    number: int
    point: dict[str, Any]
    """As the sampler drew it."""
    settings: dict[str, Any]
    """The same, as keys of [edit]."""
    gain: float | None
    low: float | None
    high: float | None
    dose: float | None
    guardrails: dict[str, float]
    """Each one's change."""
    broke: list[str]
    """The guardrails and limits that it broke, or "fit" if the recipe refused it."""


class SourceFile(TypedDict):
    name: str
    sha256: str


class Term(TypedDict):
    """One of the policy's sets or guardrails: the hash of its table, and of each file that it rests on."""

    settings: str
    files: dict[str, str]
