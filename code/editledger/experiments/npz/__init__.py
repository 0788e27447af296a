"""The NP/Z assay: does the state at an ambiguous noun carry what a comma says about the verb?"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from editledger.experiments.assay import SPLITS, AssayKind, Procedure, Stimulus, wording
from editledger.experiments.kind import Resolved
from editledger.experiments.npz.judgement import MEASURES, curve, first_word_effect, judge_assay, select
from editledger.experiments.npz.schema import NpzEntry
from editledger.fitting.sources import Finding
from editledger.formats.families import Family, read_families
from editledger.formats.pairs import Pair
from editledger.record.events import Start
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.runs import Judgement, Planned, results, rows_of

if TYPE_CHECKING:
    from editledger.experiments.experiment import Experiment
    from editledger.pages.teller import Teller


class NpzKind(AssayKind[NpzEntry]):
    """Selects one block on development families, and tests its patch on held-out ones against controls."""

    name = "npz"
    entry_type = NpzEntry

    def resolve(self, experiment: Experiment[NpzEntry]) -> Resolved[NpzEntry]:
        return Resolved(experiment.entry, ["assay"], MEASURES, self.check_draft(experiment))

    def stimuli(self, materials: Path) -> list[Stimulus]:
        return [_stimulus(family) for family in read_families(materials)]

    def procedure(self, experiment: Experiment[NpzEntry]) -> Procedure:
        return _Procedure(experiment)

    def judge_rows(self, entry: NpzEntry, sweep: list[Json], rows: list[Json]) -> Judgement:
        return judge_assay(sweep, rows)

    def further_details(self, record: Record, entry: NpzEntry, start: Start) -> Json:
        """For the page. The result cannot hold it, since the rules' details never change."""
        return {"first_word": first_word_effect(rows_of(record, start))}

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


class _Procedure:
    def __init__(self, experiment: Experiment[NpzEntry]) -> None:
        from editledger.experiments.npz.patches import Npz

        self._experiment = experiment
        self._npz = Npz(experiment.engine, experiment.entry.assay)
        experiment.runtime.tell(f"Sweeping the blocks of {experiment.name}")

    def select(self) -> tuple[list[str], list[Json]]:
        rows = self._npz.sweep(_families(self._experiment, "dev"))
        return [f"block.{select(curve(rows))}"], rows

    def evaluate(self, split: str, selected: list[str], sweep: list[Json]) -> list[Json]:
        return self._npz.evaluate(_families(self._experiment, split), int(selected[0].partition(".")[2]))


def _families(experiment: Experiment[NpzEntry], split: str) -> list[Family]:
    families = read_families(experiment.material(experiment.entry.assay.materials))
    return [family for family in families if family.split == split]


def _stimulus(family: Family) -> Stimulus:
    planned = Planned(f"family {family.content}", family.content, shard=SPLITS.index(family.split))
    prompts = {wording(prefix) for prefix in (*family.prefixes.values(), *family.lexical.values())}
    return Stimulus(family.name, planned, prompts, {f"verb\t{verb}" for verb in _verbs(family)})


def _verbs(family: Family) -> list[str]:
    """The words in which the two verbs' prefixes differ, so that spelled-out prefixes have verbs too."""
    first, second = (wording(family.prefixes[f"{verb}_no_comma"]).split() for verb in ("optional", "intransitive"))
    own = [word for word in first if word not in second], [word for word in second if word not in first]
    return [" ".join(words) for words in own if words]


KIND = NpzKind()
