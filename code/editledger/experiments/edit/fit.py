"""The fit: run the recipe once, and keep its directions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from editledger.adapters.directions import Direction, solution_bytes
from editledger.errors import BadInput
from editledger.experiments.edit.adapters import champion, directions_path
from editledger.experiments.edit.corpus import Corpus, corpus, model_state
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.experiment import Experiment
from editledger.models.memory import reusing_buffers
from editledger.models.positions import Point, spaced
from editledger.recipes.base import Factored, Fitted, Source
from editledger.record import events
from editledger.record.environment import environment
from editledger.record.files import Json, json_lines, sha256, sha256_json, write_atomic
from editledger.schema.dose import Dose

if TYPE_CHECKING:
    from editledger.fitting.study import Fit, Study

_WINDOW = 96
_SAMPLE_TOKENS = 512


def fit_inputs(experiment: Experiment[EditEntry]) -> str:
    recipe = experiment.entry.edit
    options = recipe.model_dump(mode="json", exclude=set(Dose.model_fields))
    files = [*recipe.material_paths, *map(experiment.code_path, recipe.functions)]
    return sha256_json([model_state(experiment), options, [experiment.digest(path) for path in files]])


def current_fit(experiment: Experiment[EditEntry]) -> events.Fit | None:
    """A draft's latest fit, if nothing that it read has changed."""
    event = experiment.record.last(events.Fit)
    if not event or event.inputs != fit_inputs(experiment):
        return None
    return None if experiment.workspace.differs(directions_path(experiment), event.directions) else event


def study_of(experiment: Experiment[EditEntry], recipe: Fitted) -> tuple["Study", Corpus]:
    from editledger.engine.updates import Updates
    from editledger.fitting.study import Study, writers_of

    recipe.check(experiment.checkpoint)
    writers_of(recipe, experiment.checkpoint)  # an empty envelope too is refused before the slow steps
    source = recipe if isinstance(recipe, Source) else Source()
    protocol = experiment.protocol(source.protocol)
    read = corpus(experiment, source)
    engine = experiment.engine
    beneath = champion(experiment)
    updates = Updates(engine, [beneath])
    study = Study(recipe, experiment.checkpoint, engine, updates, protocol, read.calls, experiment, beneath=beneath)
    study.read.update(read.tasks)
    return study, read


@reusing_buffers()  # from one pass through the base to the next
def run_recipe(study: "Study") -> "Fit":
    from editledger.fitting.study import Fit

    fit = study.edit.fit(study)
    returned = isinstance(fit, Fit) and (fit.directions or isinstance(study.edit, Factored))
    if not (returned and all(isinstance(d, Direction) for d in fit.directions.values())):
        raise BadInput("A recipe returns Fit({writer.path: rescale(...) or write(...)}), with at least one writer.")
    for path, direction in fit.directions.items():
        if path not in study.checkpoint.block_weights:
            raise BadInput(f"The recipe has a direction for {path}, which is no linear matrix of this base's blocks.")
        direction.validate(path, study.checkpoint.matrix(path).shape)
    figures = {str(name): float(value) for name, value in fit.diagnostics.items()}
    return replace(fit, diagnostics={name: value for name, value in figures.items() if math.isfinite(value)})


def ensure_fit(experiment: Experiment[EditEntry]) -> events.Fit | None:
    """None where the update is given."""
    recipe = experiment.entry.edit
    if not isinstance(recipe, Fitted):
        return None
    return current_fit(experiment) or _fit(experiment, recipe)


def _fit(experiment: Experiment[EditEntry], recipe: Fitted) -> events.Fit:
    from editledger.engine.start import describe

    study, read = study_of(experiment, recipe)
    experiment.runtime.tell(f"Fitting {experiment.name}")
    fit = run_recipe(study)
    edited = recipe.update(fit.solution, experiment.checkpoint) if isinstance(recipe, Factored) else fit.directions
    stored = solution_bytes(fit.solution)
    write_atomic(experiment.workspace.path(directions_path(experiment)), stored)
    sample, digest = experiment.record.store("inputs", ".jsonl", json_lines(_sample(list(study.ran.values()))))
    event = events.Fit(
        inputs=fit_inputs(experiment),
        directions=sha256(stored),
        matrices=len(edited),
        diagnostics=fit.diagnostics,
        environment=environment(**describe(study.engine)),
        tasks=sorted(study.read),
        transcripts=read.key,
        written=read.written,
        sample=sample,
    )
    return experiment.record.append(event, read.files | {sample: digest})


def _sample(points: Sequence[Point]) -> list[Json]:
    """The tokens that lead up to some of the points, spread evenly over them."""
    if not points:
        return []
    windows = []
    for point in points:
        first, *rest = point.call.tokens[: point.position + 1]
        windows.append({"task": point.call.task, "tokens": [first, *rest[-_WINDOW:]]})
    typical = fmean(min(point.position, _WINDOW) + 1 for point in points)
    return [windows[i] for i in spaced(np.arange(len(windows)), math.ceil(_SAMPLE_TOKENS / typical))]
