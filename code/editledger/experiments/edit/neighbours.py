"""The earlier edits that a new one resembles."""

from editledger.adapters.update import cosine, norm
from editledger.errors import LedgerError
from editledger.experiments.edit.adapters import adapters, champion, edit_of
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.experiment import Experiment
from editledger.record.events import Build
from editledger.record.held_out import NEAR_DUPLICATE, rough_cosine
from editledger.record.log import Ledger
from editledger.record.status import progress
from editledger.record.values import ChampionOverlap, NearDuplicate
from editledger.schema.arms import EDIT

OVERLAP = 0.3
_SKETCH_ERROR = 0.2


def near_duplicates(experiment: Experiment[EditEntry], build: Build, ledger: Ledger) -> list[NearDuplicate]:
    own = adapters(experiment, [EDIT])[EDIT]
    found = []
    for name, record in ledger.items():
        freeze = record.freeze
        if not (freeze and freeze.build and freeze.base["sha256"] == experiment.checkpoint.digest):
            continue
        try:
            if rough_cosine(record.by_hash(Build, freeze.build).sketch, build.sketch) < NEAR_DUPLICATE - _SKETCH_ERROR:
                continue
            similarity = cosine(own, edit_of(experiment, name))
        except LedgerError:  # another entry's damage is for `verify` to report, and stops nothing here
            continue
        if similarity >= NEAR_DUPLICATE:
            found.append(NearDuplicate(entry=name, cosine=similarity, verdict=progress(record).verdict))
    return found


def champion_overlap(experiment: Experiment[EditEntry]) -> ChampionOverlap | None:
    own = adapters(experiment, [EDIT])[EDIT]
    beneath = champion(experiment)
    similarity = cosine(own, beneath)
    if similarity < OVERLAP:
        return None
    return ChampionOverlap(cosine=similarity, dose=1 + similarity * norm(own) / norm(beneath))
