"""A search's run: propose a batch, fit and measure it, record it, and go on from the record."""

from collections.abc import Sequence
from typing import Any, cast

import tomlkit

from editledger.adapters.update import Update
from editledger.errors import BadInput
from editledger.experiments.edit.adapters import build_and_check, sources_of
from editledger.experiments.edit.corpus import model_state
from editledger.experiments.edit.freeze import code_paths, resolve
from editledger.experiments.edit.pretest.variants import RIVALS, Fits
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.edit.search.measuring import Measurer
from editledger.experiments.edit.search.space import Space, usual_axes
from editledger.experiments.experiment import Experiment
from editledger.fitting.sources import of_tasks
from editledger.formats.tables import read_text
from editledger.models.memory import reusing_buffers
from editledger.recipes.base import Contrasted, Fitted, Source
from editledger.record.events import Search
from editledger.record.files import Json, sha256_json, write_atomic
from editledger.record.values import SearchTrial
from editledger.schema.arms import EDIT
from editledger.schema.search import SearchSettings

_BATCH = 8


@reusing_buffers()  # from one batch to the next
def search_draft(experiment: Experiment[EditEntry], wanted: int) -> list[Search]:
    """The batches of the draft as it now stands, once it has had so many trials or has no untried setting."""
    settings = _settings(experiment)
    entry = resolve(experiment).entry
    space = Space(entry.edit, settings.vary)
    for variant in space.extremes:
        if isinstance(variant, Fitted):
            variant.check(experiment.checkpoint)
    measurer = Measurer(experiment, entry, settings)
    inputs = _inputs(experiment, settings, space)
    batches = [event for event in experiment.record.all(Search) if event.inputs == inputs]
    tried = [trial for batch in batches for trial in batch.trials]
    points = space.proposals(tried, min(_BATCH, wanted - len(tried)), settings.seed)
    if not points:
        return batches

    blocks = range(experiment.checkpoint.layers) if "source_layer" in settings.vary else ()
    fits = Fits(experiment, space.extremes, blocks)
    while points:
        experiment.runtime.tell(f"Searching {experiment.name}", len(tried), wanted)
        trials = _try(experiment, space, fits, measurer, points, len(tried) + 1)
        recorded = {task for event in experiment.record.all(Search) for task in event.tasks}
        event = Search(
            inputs=inputs,
            metric=measurer.development.stage.metric or "",
            development_tasks=len(measurer.development.tasks),
            trials=trials,
            tasks=sorted({*fits.read, *of_tasks(measurer.tasks)} - recorded),
            transcripts=fits.corpus.key,
            written=fits.corpus.written,
        )
        batches.append(experiment.record.append(event, fits.corpus.files))
        tried += trials
        points = space.proposals(tried, min(_BATCH, wanted - len(tried)), settings.seed)
    return batches


def _settings(experiment: Experiment[EditEntry]) -> SearchSettings:
    """[search], with what it leaves out filled in."""
    entry = experiment.entry
    written, recipe = entry.search or SearchSettings(), entry.edit
    sources = [own.tasks for own in (written, entry.pretest, recipe) if isinstance(own, SearchSettings | Source)]
    sources.append(recipe.positive if isinstance(recipe, Contrasted) else None)
    tasks = next(filter(None, sources), None)
    if not tasks:
        raise BadInput(f"{experiment.name} has no development tasks to search on. Give [search] `tasks`.")
    vary = written.vary or usual_axes(recipe, experiment.checkpoint.layers)
    return written.model_copy(update={"tasks": tasks, "vary": vary})


def _inputs(experiment: Experiment[EditEntry], settings: SearchSettings, space: Space) -> str:
    """All that decides a trial. The draft's own values of the varied keys do not."""
    entry = experiment.entry
    screen = entry.stage_named("screen")
    tables = [settings, space.corner, screen, *entry.guardrail]
    files = [*code_paths(experiment), *(path for table in (*tables, *space.extremes) for path in table.material_paths)]
    digests = [experiment.digest(path) for path in files]
    if not isinstance(entry.edit, Fitted):
        digests += sources_of(experiment).values()
    return sha256_json([model_state(experiment), [table.model_dump(mode="json") for table in tables], digests])


def _try(
    experiment: Experiment[EditEntry], space: Space, fits: Fits, measurer: Measurer, points: Sequence[Json], first: int
) -> list[SearchTrial]:
    trials: dict[str, Json] = {}
    candidates: dict[str, Update] = {}
    refusals = []
    for number, point in enumerate(points, first):
        arm, settings = EDIT.in_batch(str(number)), space.settings(point)
        trials[arm] = {"number": number, "point": point, "settings": settings, "guardrails": {}}
        trials[arm] |= dict.fromkeys(("gain", "low", "high", "dose"))
        try:
            variant = space.variant(settings)
            arms, _ = build_and_check(experiment, variant, fits.solution(variant))
            candidates[arm] = arms[EDIT]
        except BadInput as error:  # one setting may be impossible where others are not
            refusals.append(error)
            trials[arm]["broke"] = ["fit"]
    if first == 1 and not candidates:
        raise refusals[0]
    measured = measurer.measure(candidates) if candidates else {}
    return [cast(SearchTrial, trial | measured.get(arm, {})) for arm, trial in trials.items()]


def write_settings(experiment: Experiment[EditEntry], settings: Json) -> None:
    """Into the draft's [edit], whose comments and other keys stay."""
    path = experiment.workspace.path(experiment.entry_path)
    document: Any = tomlkit.parse(read_text(path))
    for name, value in settings.items():
        key, _, inner = name.partition(".")
        table = document["edit"].setdefault(key, {}) if inner else document["edit"]
        table[inner or key] = value
        if key in RIVALS:
            table.pop(RIVALS[key], None)
    write_atomic(path, tomlkit.dumps(document).encode())
