"""Activation patching: which heads, writes or positions carry the difference between a clean and a corrupt prompt?"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from editledger.experiments.assay import SPLITS, AssayKind, Stimulus, wording
from editledger.experiments.kind import Resolved, Sequel
from editledger.experiments.patching.judgement import MEASURES, judge_patching
from editledger.experiments.patching.schema import PatchingEntry
from editledger.experiments.patching.sites import Site
from editledger.fitting.sources import Finding
from editledger.formats.content import fingerprint
from editledger.formats.pairs import Pair
from editledger.formats.patching_items import Item, read_items
from editledger.formats.tasks import Task
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.runs import Judgement, Planned, results

if TYPE_CHECKING:
    from editledger.experiments.experiment import Experiment
    from editledger.experiments.patching.procedure import PatchingProcedure
    from editledger.pages.teller import Teller


class PatchingKind(AssayKind[PatchingEntry]):
    """Sweeps sites on development items, and tests the strongest on held-out ones against controls."""

    name = "patching"
    entry_type = PatchingEntry

    def resolve(self, experiment: Experiment[PatchingEntry]) -> Resolved[PatchingEntry]:
        remarks = self.check_draft(experiment)
        procedure = self.procedure(experiment)
        measures = [*MEASURES, *(f"sweep.{site.name}" for site in procedure.sites)]
        return Resolved(experiment.entry, ["assay"], measures, remarks + procedure.remarks())

    def stimuli(self, materials: Path) -> list[Stimulus]:
        return [_stimulus(item) for item in read_items(materials)]

    def procedure(self, experiment: Experiment[PatchingEntry]) -> PatchingProcedure:
        from editledger.experiments.patching.procedure import PatchingProcedure

        return PatchingProcedure(experiment)

    def judge_rows(self, entry: PatchingEntry, sweep: list[Json], rows: list[Json]) -> Judgement:
        return judge_patching(entry, sweep, rows)

    @property
    def teller(self) -> Teller:
        from editledger.experiments.patching.page import PatchingTeller

        return PatchingTeller()

    def finding(self, experiment: Experiment[PatchingEntry]) -> Finding | None:
        sites = _selected(experiment.record)
        if not sites:
            return None
        items = read_items(experiment.material(experiment.entry.assay.materials))
        dev = [item for item in items if item.split == "dev"]
        return Finding(
            pairs=[Pair(f"{experiment.name}/{item.id}", item.clean.text, item.corrupt.text) for item in dev],
            layers=sorted({site.layer for site in sites}),
            sites=list(dict.fromkeys(site.component for site in sites)),
        )

    def draft_from(self, record: Record) -> Sequel | None:
        from editledger.experiments.patching.sequel import edit_from

        sites = _selected(record)
        return edit_from(record, sites) if sites else None


def _selected(record: Record) -> list[Site]:
    """Empty until the assay has a verdict."""
    result = results(record).get("assay")
    return [Site.named(name) for name in result.details["selected"]] if result else []


def _stimulus(item: Item) -> Stimulus:
    prompts = item.clean.text, item.corrupt.text
    as_task = Task(prompt=item.clean.text, choices=(item.answer, item.foil))  # so that no edit is confirmed on it
    planned = Planned(
        f"item {fingerprint(prompts, item.answer, item.foil)}", as_task.content, shard=SPLITS.index(item.split)
    )
    traits = {f"group\t{item.group}"} if item.group else set()
    return Stimulus(item.id, planned, set(map(wording, prompts)), traits)


KIND = PatchingKind()
