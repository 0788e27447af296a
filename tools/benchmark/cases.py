"""The words that the command, the rows and the report share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmark.child import Json


class Unmeasured(Exception):
    pass


@dataclass(frozen=True)
class Options:
    """See `--help`."""

    model: str | None
    dtype: str
    nf4: bool
    scale: float
    long: bool
    shared: bool
    blimp: Path | None
    counterfact: Path | None
    easyedit: Path | None
    layers: int | None
    tiny: bool
    batch: list[int] | None
    repeats: int
    only: str | None
    floor: bool
    stock: bool
    against: list[str] | None
    arms: int
    peers: Path | None
    cache: Path

    def scaled(self, count: int, least: int = 1) -> int:
        return max(least, round(count * self.scale))


@dataclass(frozen=True)
class Side:
    name: str
    target: str
    """MODULE:FUNCTION in this package."""
    settings: Json = field(default_factory=dict)
    """Added to the case's job."""
    own_environment: bool = False
    own_target: float | None = None
    """How many times as fast as this peer, where that is more than the case asks."""


@dataclass(frozen=True)
class Check:
    what: str
    value: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.value <= self.limit  # false for NaN


@dataclass(frozen=True)
class Case:
    title: str
    target: float
    """How many times as fast as the fastest peer."""
    job: Json
    ours: Side
    peers: list[Side]
    compare: Callable[[Any, Any], list[Check]]
    """From our result and a peer's."""
    beside: list[Side] = field(default_factory=list)
    """Timed for scale, and no peer."""
    memory_target: int | None = None
    has_products: bool = True
    """It runs a model on the CPU, so `--floor` applies."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    load_seconds: float | None
    peak_bytes: int
    gpu_peak_bytes: int | None
