"""What assays share: select sites on development items, record that, and only then see the test items."""

from __future__ import annotations

import re
import unicodedata
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self, TypeVar

from pydantic import model_validator

from editledger.errors import InvalidRun, some
from editledger.experiments.kind import Kind, Plan
from editledger.formats.content import squeeze
from editledger.models.memory import reusing_buffers
from editledger.record.events import Selection, Start
from editledger.record.files import Json
from editledger.record.held_out import HELD_OUT_EVENTS, HeldOut
from editledger.record.log import Ledger, Record, records
from editledger.record.runs import Judgement, Planned, observations, rows_of
from editledger.schema.entry import Entry
from editledger.schema.fields import Material, Settings

if TYPE_CHECKING:
    from editledger.experiments.experiment import Experiment
    from editledger.experiments.running import Running

SPLITS = ("dev", "test")
"""In the order of their shards."""
IDENTITY_NATS = 1e-4
_PUNCTUATION = re.compile("[.,;:!?\"'\u2018\u2019\u201c\u201d\u3001\u3002]")


class AssaySettings(Settings):
    """What every [assay] table says."""

    materials: Material


class AssayEntry(Entry):
    """An experiment that patches activations, and changes no weight."""

    assay: AssaySettings

    @model_validator(mode="after")
    def _on_the_base(self) -> Self:
        if self.base.generation:
            raise ValueError("An assay runs on the unedited base. Remove `generation`.")
        return self


A = TypeVar("A", bound=AssayEntry)


@dataclass(frozen=True)
class Stimulus:
    """An item or a family, as held-out accounting sees it."""

    name: str
    planned: Planned
    prompts: set[str]
    """Its wordings. A test item that shares one with an item seen before is not fresh."""
    traits: set[str]
    """What else a test item should not share with a development one."""

    @property
    def held_out(self) -> bool:
        return SPLITS[self.planned.shard] == "test"


def wording(text: str) -> str:
    """Case, spacing and punctuation do not make a prompt new."""
    return squeeze(_PUNCTUATION.sub(" ", unicodedata.normalize("NFKC", text).casefold()))


def require_identity(error: float) -> None:
    if error > IDENTITY_NATS:
        raise InvalidRun(f"An identity patch moved a score by {error:.2g} nats; the limit is {IDENTITY_NATS:g}.")


class Procedure(Protocol):
    """An assay's two steps on a loaded base."""

    def select(self) -> tuple[list[str], list[Json]]:
        """The sites chosen on the development items, and the sweep's rows."""

    def evaluate(self, split: str, selected: list[str], sweep: list[Json]) -> list[Json]:
        """The rows of the selected sites' patches beside their controls."""


class AssayKind(Kind[A]):
    """A kind of experiment with one stage, which keeps the test items unseen until the selection is on disk."""

    @abstractmethod
    def stimuli(self, materials: Path) -> list[Stimulus]: ...

    @abstractmethod
    def procedure(self, experiment: Experiment[A]) -> Procedure: ...

    @abstractmethod
    def judge_rows(self, entry: A, sweep: list[Json], rows: list[Json]) -> Judgement: ...

    def check_draft(self, experiment: Experiment[A]) -> list[str]:
        """Read the materials, and refuse a base that cannot run. Returns remarks for the freeze."""
        names = _overlapping(self._own_stimuli(experiment))
        experiment.runtime.bases.require_runnable(experiment.base)
        if not names:
            return []
        return [f"The result will be labelled, because these test items overlap development ones: {some(names, 5)}."]

    def plan(self, batch: Sequence[Experiment[A]], stage: str) -> Plan:
        [experiment] = batch
        stimuli = self._own_stimuli(experiment)
        ledger = records(experiment.workspace, HELD_OUT_EVENTS)
        test = [stimulus for stimulus in stimuli if stimulus.held_out]
        prompts = {prompt for stimulus in test for prompt in stimulus.prompts}
        alike = [stimulus for stimulus in self._begun_on(ledger) if stimulus.prompts & prompts]
        labels = []
        if HeldOut(ledger).spent_for(experiment.name, [stimulus.planned for stimulus in test + alike]):
            labels.append("reused")
        if _overlapping(stimuli):
            labels.append("overlaps development")
        return Plan([stimulus.planned for stimulus in stimuli], labels)

    def _own_stimuli(self, experiment: Experiment[A]) -> list[Stimulus]:
        return self.stimuli(experiment.material(experiment.entry.assay.materials))

    def _begun_on(self, ledger: Ledger) -> list[Stimulus]:
        """The materials of every assay of this kind that has begun a run."""
        files = set()
        for record in ledger.values():
            freeze = record.freeze
            if freeze and freeze.experiment == self.name and record.all(Start):
                files.add(record.file(freeze, freeze.materials[freeze.entry["assay"]["materials"]]))
        return [stimulus for file in files for stimulus in self.stimuli(file)]

    @reusing_buffers()  # from the sweep to each split
    def run(self, runs: Sequence[Running[A]]) -> None:
        from editledger.engine.start import describe

        [run] = runs
        experiment = run.experiment
        procedure = self.procedure(experiment)
        selection = run.selection or run.keep_selection(*procedure.select())
        sweep = run.record.rows(selection, selection.rows)
        # Only now, with the selection on disk, does the model see a test item.
        for shard, split in enumerate(SPLITS):
            if not run.has_shard(shard):
                rows = procedure.evaluate(split, selection.selected, sweep)
                run.keep_shard(shard, rows, describe(experiment.engine))
        run.finish()

    def judge(self, record: Record, entry: A, start: Start) -> Judgement | None:
        selections = record.of_run(Selection, start)
        if not selections or len(observations(record, start)) != len(SPLITS):
            return None
        return self.judge_rows(entry, record.rows(selections[-1], selections[-1].rows), rows_of(record, start))


def _overlapping(stimuli: Sequence[Stimulus]) -> list[str]:
    """The names of the test items that share a wording or a trait with a development one."""
    development = {key for stimulus in stimuli if not stimulus.held_out for key in stimulus.prompts | stimulus.traits}
    return [s.name for s in stimuli if s.held_out and (s.prompts | s.traits) & development]
