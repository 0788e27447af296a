"""An entry's placebos: made with the model when they are first needed, and rebuilt exactly ever after."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from editledger.adapters import placebos
from editledger.adapters.factors import Adapter
from editledger.adapters.update import Update, low_rank, scaled
from editledger.adapters.whole_models import WholeModel
from editledger.experiments.edit.adapters import (
    Packed,
    adapters,
    champion,
    checked,
    on_disk,
    pack,
    read_arms,
    require_same,
    stored_solution,
    write,
)
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.edit.tasks import frozen_tasks
from editledger.experiments.experiment import Experiment
from editledger.models.stored import read_tensors, tensor_bytes
from editledger.models.tokens import Ids
from editledger.recipes.base import WithPlacebos
from editledger.record.environment import environment
from editledger.record.events import Fit, Freeze, Placebos, Result
from editledger.record.held_out import family
from editledger.record.log import Record, records
from editledger.schema.arms import EDIT, Arm, with_role

_FEWEST_POSITIONS = 96
"""With fewer, mixes of the fit's own writes would span too little, and prose is added."""


def placebo_names(entry: EditEntry) -> list[Arm]:
    return [arm for stage in entry.stage for arm in stage.placebo_arms]


def placebo_adapters(experiment: Experiment[EditEntry], wanted: Sequence[Arm]) -> dict[str, Update]:
    """From their folders, or rebuilt, or made now."""
    recorded = ensure_placebos(experiment)
    if not on_disk(experiment, recorded.arms):
        rebuild_placebos(experiment, recorded)
    return read_arms(experiment, wanted)


def any_adapters(experiment: Experiment[EditEntry], wanted: Sequence[Arm]) -> dict[str, Update]:
    """The edit, controls and placebos alike."""
    drawn = with_role("placebo", wanted)
    built = adapters(experiment, [arm for arm in wanted if arm not in drawn])
    return built | placebo_adapters(experiment, drawn) if drawn else built


def rebuild_placebos(experiment: Experiment[EditEntry], recorded: Placebos, out: Path | None = None) -> None:
    shapes = experiment.record.file(recorded, recorded.shapes) if recorded.shapes else None
    packed = _packed(experiment, _unsized(experiment, recorded.seed, shapes), recorded.scales)
    require_same(packed, recorded.arms)
    write(experiment, packed, out)


def ensure_placebos(experiment: Experiment[EditEntry]) -> Placebos:
    record = experiment.record
    if not record.last(Placebos):
        # `export` and `server` come here without the entry's lock, and two sets would be rivals.
        with experiment.workspace.lock(record.folder, f"Another process is working on {experiment.name}."):
            record.refresh()
            if not record.last(Placebos):
                _make(experiment)
    return record.all(Placebos)[0]


def _make(experiment: Experiment[EditEntry]) -> Placebos:
    from editledger.engine.start import describe
    from editledger.experiments.edit.dose import doses, ordinary_inputs, scales_for

    engine = experiment.engine
    experiment.runtime.tell(f"Making the placebos of {experiment.name}")
    ledger = records(experiment.workspace, (Freeze, Fit, Result))
    relatives = [ledger[name] for name in family(ledger, experiment.name)]
    seed = relatives[0].frozen.hash
    fit_inputs = _fit_inputs(experiment, relatives)
    inputs = [*fit_inputs, *ordinary_inputs(engine.tokens)]
    beneath = champion(experiment)

    files = {}
    shapes = None
    written_on = fit_inputs if sum(map(len, fit_inputs)) >= _FEWEST_POSITIONS else inputs
    needed = _shapes(experiment, beneath, written_on, seed) if experiment.record.frozen.fit else {}
    if needed:
        path, digest = experiment.record.store("placebos", ".safetensors", tensor_bytes(needed))
        files[path] = digest
        shapes = experiment.workspace.path(path)
    unsized = _unsized(experiment, seed, shapes)

    built = [arm for arm in experiment.entry.stage_named("confirm").arms if not arm.is_reference]
    arms = adapters(experiment, built)
    known = doses(engine, beneath, arms, inputs)
    as_large = {arm: _sized(experiment, placebo, arms[EDIT], 1) for arm, placebo in unsized.items()}
    scales, reached = scales_for(engine, beneath, as_large, known[EDIT], inputs)
    packed = _packed(experiment, unsized, scales)
    write(experiment, packed)
    event = Placebos(
        seed=seed,
        family=relatives[0].name,
        shapes=next(iter(files), None),
        scales=scales,
        doses=known | reached,
        arms=packed.report,
        environment=environment(**describe(engine)),
    )
    return experiment.record.append(event, files)


def _fit_inputs(experiment: Experiment[EditEntry], relatives: Sequence[Record]) -> list[Ids]:
    """Those of the first of the family that has any, so that all its members meet the same placebos."""
    judged = {task.id for stage in experiment.entry.stage for task in frozen_tasks(experiment.record, stage)}
    for record in relatives:
        fit = record.by_hash(Fit, record.frozen.fit) if record.frozen.fit else None
        if fit and fit.sample:
            return [row["tokens"] for row in record.rows(fit, fit.sample) if row["task"] not in judged]
    return []


def _shapes(experiment: Experiment[EditEntry], beneath: Adapter, inputs: list[Ids], seed: str) -> placebos.Shapes:
    from editledger.engine.score import activations
    from editledger.engine.updates import Updates
    from editledger.fitting.study import Study
    from editledger.models.architectures import layer_of

    engine = experiment.engine
    recipe, solution = experiment.entry.edit, stored_solution(experiment)
    updates = Updates(engine, [beneath])
    if isinstance(recipe, WithPlacebos):
        study = Study(
            recipe, experiment.checkpoint, engine, updates, experiment.protocol(None), [], experiment, beneath=beneath
        )
        return recipe.placebo_shapes(study, solution, inputs, seed)
    directions = solution.directions
    layers = {path: layer_of(path) or 0 for path in directions}
    positions = [range(1, len(tokens)) for tokens in inputs]  # the first position's writes are huge, and say nothing
    found = engine.within_memory(lambda: activations(engine, updates, inputs, positions, layers, ["output"]))
    writes = {path: values.float().numpy() for path, values in found["output"].items()}
    return placebos.shapes_of(writes, directions, seed)


def _unsized(experiment: Experiment[EditEntry], seed: str, shapes: Path | None) -> Mapping[str, Update]:
    names = placebo_names(experiment.entry)
    recipe, solution, checkpoint = experiment.entry.edit, stored_solution(experiment), experiment.checkpoint
    edit = adapters(experiment, [EDIT])[EDIT]
    if isinstance(edit, WholeModel):
        return {arm: replace(edit, shuffle=f"{seed} {arm}") for arm in names}
    stored = read_tensors(shapes) if shapes else {}
    if isinstance(recipe, WithPlacebos):
        return recipe.placebos(placebos.Draw(solution, edit, stored, checkpoint, seed, names))
    if not stored:
        return placebos.shuffled(edit, seed, names)
    return placebos.drawn(solution.directions, stored, recipe, checkpoint, seed, names)


def _sized(experiment: Experiment[EditEntry], placebo: Update, edit: Update, scale: float) -> Update:
    """A recipe's own placebos may lie in other matrices than the edit, and keep their own proportions."""
    if isinstance(placebo, WholeModel):
        return scaled(placebo, scale)
    own_proportions = isinstance(experiment.entry.edit, WithPlacebos)
    return placebos.sized(placebo, placebo if own_proportions else low_rank(edit), scale)


def _packed(experiment: Experiment[EditEntry], unsized: Mapping[str, Update], scales: dict[str, float]) -> Packed:
    edit = adapters(experiment, [EDIT])[EDIT]
    arms = {arm: _sized(experiment, placebo, edit, scales[arm]) for arm, placebo in unsized.items()}
    return pack(experiment, arms, checked(experiment, experiment.entry.edit, stored_solution(experiment), arms))
