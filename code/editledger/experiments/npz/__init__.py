"""The NP/Z assay: does the state at an ambiguous noun carry what a comma says about the verb?"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from editledger.experiments.kind import Kind, Plan, Resolved
from editledger.experiments.npz.judgement import MEASURES, SPLITS, curve, judge_assay, select
from editledger.experiments.npz.schema import NpzEntry
from editledger.fitting.sources import Finding
from editledger.formats.families import Family, read_families
from editledger.formats.pairs import Pair
from editledger.record.events import Selection, Start
from editledger.record.held_out import HELD_OUT_EVENTS, HeldOut
from editledger.record.log import Record, records
from editledger.record.runs import Judgement, Planned, observations, results, rows_of

if TYPE_CHECKING:
    from editledger.experiments.experiment import Experiment
    from editledger.experiments.running import Running
    from editledger.pages.teller import Teller


class NpzKind(Kind[NpzEntry]):
    name = "npz"
    entry_type = NpzEntry

    def resolve(self, experiment: Experiment[NpzEntry]) -> Resolved[NpzEntry]:
        _families(experiment)
        experiment.runtime.bases.require_runnable(experiment.base)
        return Resolved(experiment.entry, ["assay"], MEASURES)

    def plan(self, batch: Sequence[Experiment[NpzEntry]], stage: str) -> Plan:
        [experiment] = batch
        plan = [
            Planned(f"family {family.content}", family.content, shard=SPLITS.index(family.split))
            for family in _families(experiment)
        ]
        held_out = HeldOut(records(experiment.workspace, HELD_OUT_EVENTS))
        reused = held_out.spent_for(experiment.name, [family for family in plan if family.shard])
        return Plan(plan, ["reused"] if reused else [])

    def run(self, runs: Sequence[Running[NpzEntry]]) -> None:
        from editledger.engine.start import describe
        from editledger.experiments.npz.patches import Npz

        [run] = runs
        experiment = run.experiment
        assay = experiment.entry.assay
        npz = Npz(experiment.engine, assay)
        experiment.runtime.tell(f"Sweeping the blocks of {experiment.name}")
        selection = run.selection
        if not selection:
            rows = npz.sweep(_families(experiment, "dev"))
            selection = run.keep_selection([f"block.{select(curve(rows))}"], rows)
        # Only now, with the block on disk, does the model see a test family.
        block = int(selection.selected[0].partition(".")[2])
        for shard, split in enumerate(SPLITS):
            if not run.has_shard(shard):
                run.keep_shard(shard, npz.evaluate(_families(experiment, split), block), describe(experiment.engine))
        run.finish()

    def judge(self, record: Record, entry: NpzEntry, start: Start) -> Judgement | None:
        selections = record.of_run(Selection, start)
        if not selections or len(observations(record, start)) != len(SPLITS):
            return None
        return judge_assay(record.rows(selections[-1], selections[-1].rows), rows_of(record, start))

    @property
    def teller(self) -> Teller:
        from editledger.experiments.npz.page import NpzTeller

        return NpzTeller()

    def finding(self, experiment: Experiment[NpzEntry]) -> Finding | None:
        result = results(experiment.record).get("assay")
        if not result:
            return None
        pairs = [
            Pair(f"{experiment.name}/{dev.name}", dev.prefixes["optional_comma"], dev.prefixes["optional_no_comma"])
            for dev in _families(experiment, "dev")
        ]
        block = int(result.measures["selected_block"]["value"])
        return Finding(pairs, [block], [f"{experiment.entry.assay.site}.{block}"])


def _families(experiment: Experiment[NpzEntry], split: str | None = None) -> list[Family]:
    families = read_families(experiment.material(experiment.entry.assay.materials))
    return [family for family in families if split in (None, family.split)]


KIND = NpzKind()
