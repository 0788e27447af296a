"""The one view of an entry, from which the terminal, Markdown, JSON and the site are all drawn."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from editledger.record.files import Json
from editledger.record.status import Status
from editledger.schema.arms import Arm
from editledger.schema.measures import Measures

if TYPE_CHECKING:  # `list` imports this module, and should not wait for the entry file's schema
    from editledger.record.predictions import Scored


@dataclass(frozen=True)
class Flip:
    """A task that the edit lost or won against the first reference."""

    task: str
    won: bool
    prompt: str
    reference: str | None
    """None where the outcomes came without replies."""
    edit: str | None
    unsolved: str | None = None
    """Why the loser did not solve it: wrong, over budget, error, or right but over budget."""


@dataclass(frozen=True)
class Recount:
    """What a page says of a run, beyond its recorded measures."""

    aggregates: dict[str, str] = field(default_factory=dict)
    """How each behaviour that the stage declares is summed up over an arm."""
    wins: dict[str, int] = field(default_factory=dict)
    losses: dict[str, int] = field(default_factory=dict)
    """How many of the flips had each reason, where they were counted."""
    by: dict[str, Measures] = field(default_factory=dict)
    """Breakdowns by column, for a run whose rules recorded none."""


@dataclass(frozen=True)
class Run:
    """One attempt at a stage, finished or not."""

    stage: str
    batch: str
    replicate: bool
    source: str
    """local, imported, or the kind of server or harness."""
    evaluation_set: str
    """A hash of the planned tasks. Gains can be set side by side only where it is the same."""
    set: str | None
    """The policy's name for its tasks and settings."""
    arms: list[Arm]
    started: str
    ended: str | None
    verdict: str | None
    rule: str | None
    labels: list[str]
    measures: Measures
    details: Json
    errors: list[str]
    restarts: int
    """How often it was taken up again after a stop."""
    probes: list[Json]
    """The proofs that each arm was live."""
    imports: list[Json]
    environment: Json
    files: list[str]
    guardrail_files: list[str]
    flips: list[Flip]
    """The first tasks lost and won against the first reference."""
    recount: Recount = field(default_factory=Recount)
    private: bool = False
    """Its prompts and replies were taken out for publication."""


@dataclass(frozen=True)
class Moment:
    """One line of an entry's timeline."""

    time: str
    kind: str
    file: str
    about: Json
    """The event's stage, batch, arm, verdict and the like, where it has them."""


@dataclass(frozen=True)
class Attempts:
    """How often a family of near-duplicates was tried."""

    entries: list[str]
    """Those that began a run, in the order of their freezes."""
    confirmations: int


@dataclass(frozen=True)
class View(Status):
    """All that is known of an entry. `show --json` prints it, and every page is drawn from it."""

    experiment: str
    """The name of its kind of experiment."""
    spec: Json
    measures: Measures
    predictions: list[Scored]
    runs: list[Run]
    fit: Json | None
    build: Json | None
    pretest: Json | None
    sweeps: list[Json]
    searches: list[Json]
    freeze: Json | None
    notes: list[Json]
    """Notes and the withdrawal, each with its time and whether it came after the freeze."""
    timeline: list[Moment]
    problems: list[str]
    """Why the entry fails verification."""
    written: str
    """entry.toml itself. Empty if it cannot be read, or is no longer what was frozen."""
    placebos: Json | None
    selected: list[str]
    """The sites that an assay chose on its development items."""
    attempts: Attempts | None
    concessions: list[str]
    """What the policy accepted in promoting it, that the defaults would not."""
    obstacle: str | None
    """Why it cannot take its next step."""
    mistake: str | None
    """Why a draft's entry.toml is not valid."""

    def decisive(self, stage: str | None = None) -> Run | None:
        """The latest run with a result of its own. A replicate never replaces one."""
        judged = [run for run in self.runs if run.rule and not run.replicate and stage in (None, run.stage)]
        return judged[-1] if judged else None
