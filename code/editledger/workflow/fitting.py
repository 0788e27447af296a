"""fit: run the recipe once, and keep its directions."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from editledger.adapters.directions import directions_bytes
from editledger.errors import BadInput
from editledger.formats.pairs import Pair
from editledger.record.environment import environment
from editledger.record.events import Event
from editledger.record.files import sha256, write_atomic
from editledger.record.workspace import Where
from editledger.schema.recipes import Contrast, Custom, Imported, Placed, Source
from editledger.workflow.adapters import champion, current_fit, directions_path, fit_inputs
from editledger.workflow.bench import Bench, Progress
from editledger.workflow.corpus import Corpus, corpus, of_material, of_pairs, pairs_of
from editledger.workflow.experiment import Experiment, working_on

if TYPE_CHECKING:
    from editledger.recipes.study import Study


@dataclass(frozen=True)
class Fitted:
    name: str
    directions: str
    """SHA256 of the directions file."""
    matrices: int
    diagnostics: dict[str, float]


def fit(entry: str, *, workspace: Where = ".", device: str | None = None, progress: Progress | None = None) -> Fitted:
    """Fit a draft's directions on its fit split, unless they are up to date."""
    with working_on(Bench(workspace, device, progress), entry) as [experiment]:
        experiment.require_draft("fit")
        if not (event := ensure_fit(experiment)):
            raise BadInput(f"{experiment.name} imports an adapter, which needs no fit. Build or freeze it.")
        return Fitted(experiment.name, event.data["directions"], event.data["matrices"], event.data["diagnostics"])


def study_of(experiment: Experiment, edit: Placed) -> tuple["Study", Corpus]:
    from editledger.engine.updates import Updates
    from editledger.recipes.study import Study, writers_of

    pairs: dict[str, list[Pair]] = {}
    read = Corpus()
    if isinstance(edit, Contrast):
        pairs, layers = pairs_of(experiment, edit)
        edit = edit.model_copy(update={"layers": layers})
        read = Corpus(tasks=of_pairs(pair for split in pairs.values() for pair in split))
    writers_of(edit, experiment.checkpoint)  # a wrong layer is refused before the slow steps
    protocol = experiment.protocol(edit.protocol if isinstance(edit, Source) else None)
    if isinstance(edit, Source):
        read = corpus(experiment, edit)
    for path in edit.materials.values() if isinstance(edit, Custom) else ():
        read.tasks.extend(of_material(experiment.material(path)))
    engine = experiment.engine
    updates = Updates(engine, [champion(experiment)])
    return Study(edit, experiment.checkpoint, engine, updates, protocol, read.calls, pairs, experiment.material), read


def ensure_fit(experiment: Experiment) -> Event | None:
    """None for an imported adapter."""
    if isinstance(edit := experiment.edit, Imported):
        return None
    if event := current_fit(experiment):
        return event
    from editledger.engine.start import describe
    from editledger.recipes.catalogue import fit_recipe

    study, read = study_of(experiment, edit)
    experiment.bench.tell(f"Fitting {experiment.name}")
    fitted = fit_recipe(study, experiment.source)
    stored = directions_bytes(fitted.directions)
    # The next fit replaces this file, so it is the freeze that vouches for it and not this event.
    write_atomic(experiment.workspace.path(directions_path(experiment)), stored)
    data = {
        "inputs": fit_inputs(experiment),
        "directions": sha256(stored),
        "matrices": len(fitted.directions),
        "diagnostics": fitted.diagnostics,
        "transcripts": read.key,
        "environment": environment(**describe(study.engine)),
        "tasks": read.tasks,
    }
    return experiment.record.append("fit", data, read.written)
