"""What a kind of experiment must say: how to validate, plan, run, judge and tell itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from editledger.errors import BadInput
from editledger.record.events import Freeze, Start
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.runs import Judgement, Planned
from editledger.record.values import SequentialTest
from editledger.record.view import Flip
from editledger.schema.arms import Arm
from editledger.schema.entry import Entry

if TYPE_CHECKING:
    from editledger.experiments.experiment import Experiment
    from editledger.experiments.running import Running
    from editledger.fitting.sources import Finding
    from editledger.pages.teller import Teller
    from editledger.record.held_out import HeldOut

E = TypeVar("E", bound=Entry)


@dataclass(frozen=True)
class Plan:
    """Which tasks a run takes, in what order, and where its shards and looks end."""

    tasks: list[Planned]
    labels: list[str] = field(default_factory=list)
    test: SequentialTest | None = None
    pool: tuple[bytes, str] | None = None
    """The pool's file as it is now, and its name, if it has grown since the freeze."""


@dataclass(frozen=True)
class Workload:
    """The most that a run could take."""

    arms: int = 0
    rows: int = 0
    most_new_tokens: int = 0
    """These three are of the stage's own arms on its own tasks."""
    guardrails: dict[str, list[str]] = field(default_factory=dict)
    """Each one's tasks."""
    guardrail_rows: int = 0
    placebos: int = 0
    most_placebo_rows: int = 0
    most_placebo_tokens: int = 0
    """Only an edit that beats the references meets its placebos, and most of them leave long before the end."""
    peak_bytes: int = 0
    """An estimate, if the model runs here and is on this machine."""


@dataclass(frozen=True)
class Resolved(Generic[E]):
    """A draft that has passed the quick checks."""

    entry: E
    """With every default filled in."""
    stages: list[str]
    measures: Collection[str]
    """The names that a prediction may use."""
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Sequel:
    """The draft that follows from an entry."""

    text: str
    """Its entry.toml."""
    materials: dict[str, bytes]
    """Files that it names, by their paths."""


class Kind(ABC, Generic[E]):
    """A kind of experiment. Reading a ledger loads it, so its methods import what is heavy as they need it."""

    name: ClassVar[str]
    """That of its module."""
    entry_type: type[E]
    rule_versions: ClassVar[Collection[int]] = (1,)
    """A freeze takes the highest. A version's verdicts and measures never change once it is released."""

    @abstractmethod
    def resolve(self, experiment: Experiment[E]) -> Resolved[E]:
        """Validate a draft. This comes first in a freeze, so that a slip is not found after an hour's fit."""

    def prepare(self, experiment: Experiment[E], entry: E, freeze: Freeze) -> tuple[Freeze, dict[str, str]]:
        """Do the slow work of a freeze. Returns the event, completed, and further files with their hashes."""
        return freeze, {}

    @abstractmethod
    def plan(self, batch: Sequence[Experiment[E]], stage: str) -> Plan: ...

    def conditions(self, experiment: Experiment[E], stage: str) -> Json | None:
        """What entries must have in common to share a batch. None where they always run alone."""
        return None

    def arms(self, experiment: Experiment[E], stage: str) -> list[Arm]:
        return []

    def workload(self, batch: Sequence[Experiment[E]], stage: str, tasks: Sequence[Planned]) -> Workload:
        return Workload()

    def source(self, experiment: Experiment[E], stage: str) -> str:
        """How the record names the way in which a stage runs. Refuses one that cannot run as asked."""
        runtime = experiment.runtime
        if (runtime.server or runtime.scheduler) and not runtime.queued:
            raise BadInput(f"{experiment.name} is an assay, which runs in this process. Drop --server and --scheduler.")
        return "local"

    @abstractmethod
    def run(self, runs: Sequence[Running[E]]) -> None:
        """Measure what a batch's runs still lack, and record each one's result."""

    @abstractmethod
    def judge(self, record: Record, entry: E, start: Start) -> Judgement | None:
        """A pure function of the run's events. None while it is unfinished."""

    @property
    @abstractmethod
    def teller(self) -> Teller: ...

    def flips(self, record: Record, entry: E, start: Start) -> list[Flip]:
        return []

    def further_details(self, record: Record, entry: E, start: Start) -> Json:
        """What a page tells of a finished run, beyond what its result holds."""
        return {}

    def pools(self, record: Record) -> dict[str, Callable[[], list[Planned]]]:
        """By name, a way to read the tasks from which a frozen entry draws fresh ones."""
        return {}

    def shortage(self, record: Record, entry: E, held_out: HeldOut) -> str | None:
        """Why the stage that is due could not begin, for want of fresh tasks."""
        return None

    def finding(self, experiment: Experiment[E]) -> Finding | None:
        """What a recipe can take from it, once it has finished."""
        return None

    def draft_from(self, record: Record) -> Sequel | None:
        """What follows from a frozen entry. None where `new --from` should copy it."""
        return None
