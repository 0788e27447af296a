"""The sweep: variants of a draft, pre-tested from one capture and one loaded base."""

from collections.abc import Mapping, Sequence
from itertools import product

from editledger.errors import BadInput
from editledger.experiments.edit.adapters import build_and_check, champion
from editledger.experiments.edit.corpus import corpus
from editledger.experiments.edit.pretest.judgement import judge_pretest, tabulate
from editledger.experiments.edit.pretest.run import observed_on, settings_of, tasks_read
from editledger.experiments.edit.pretest.variants import Fits, variant_of
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.experiment import Experiment
from editledger.recipes.base import Recipe, Source
from editledger.record.events import Sweep
from editledger.record.files import Json
from editledger.record.runs import Judgement
from editledger.schema.arms import EDIT

MOST_VARIANTS = 200


def sweep_draft(experiment: Experiment[EditEntry], axes: Mapping[str, Sequence[object]]) -> Sweep:
    recipe = experiment.entry.edit
    settings = settings_of(experiment)
    axes = {name: list(dict.fromkeys(values)) for name, values in axes.items() if values}
    changes = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    if not axes or len(changes) > MOST_VARIANTS:
        raise BadInput(f"Give sizes, signs, ranks or layers that make 1 to {MOST_VARIANTS} variants.")
    variants = [_variant(recipe, change) for change in changes]
    fits = Fits(experiment, variants)
    source = {"transcripts", "tasks", "max_tokens"}
    same_source = isinstance(recipe, Source) and recipe.model_dump(include=source) == settings.model_dump(
        include=source
    )
    read = fits.corpus if same_source else corpus(experiment, settings)
    beneath = champion(experiment)

    rows = []
    for done, (change, variant) in enumerate(zip(changes, variants, strict=True)):
        experiment.runtime.tell(f"Sweeping {experiment.name}", done, len(variants))
        arms, figures = build_and_check(experiment, variant, fits.solution(variant))
        observed = observed_on(experiment, settings, read, beneath, arms, {})
        judgement = judge_pretest(tabulate(observed), settings)
        rows.append(_row(change, figures[EDIT]["size"], judgement, observed["target"]))
    event = Sweep(
        variants=rows,
        tasks=sorted({*fits.read, *tasks_read(experiment, settings, read)}),
        transcripts=read.key,
        written=read.written,
    )
    return experiment.record.append(event, read.files)


def _variant(edit: Recipe, change: Json) -> Recipe:
    keys = {name: value for name, value in change.items() if name != "sign"} | {"controls": min(edit.controls, 1)}
    if "sign" in change:
        keys["gain"] = change["sign"] * (abs(edit.gain) or 1)
    return variant_of(edit, keys, "sweep")


def _row(change: Json, size: float, judgement: Judgement, target: str | None) -> Json:
    values = {name: float(measure.value) for name, measure in judgement.measures.items()}
    return {
        "change": change,
        "size": size,
        "verdict": judgement.verdict,
        "target_effect": values.get(f"{target or 'all'}.d_logp"),
        "damage": values.get("damage"),
        "worst_kl": values.get("worst_kl"),
        "worst_cell": judgement.details["worst_cell"],
    }
