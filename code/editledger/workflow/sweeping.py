"""sweep: variants of a draft, pre-tested from one capture and one loaded base."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from pydantic import ValidationError

from editledger.adapters.build import Arms, build, build_imported
from editledger.adapters.checker import check
from editledger.adapters.directions import Directions
from editledger.adapters.lora import read_lora
from editledger.errors import BadInput
from editledger.record.files import Json
from editledger.record.workspace import Where
from editledger.schema.recipes import Edit, Imported, Placed, Source
from editledger.verdicts.runs import pretest_result
from editledger.workflow.adapters import champion
from editledger.workflow.bench import Bench, Progress
from editledger.workflow.corpus import Corpus, corpus
from editledger.workflow.experiment import Experiment, working_on
from editledger.workflow.fitting import study_of
from editledger.workflow.pretesting import observed_on, settings_of

MOST_VARIANTS = 200


@dataclass(frozen=True)
class Swept:
    name: str
    variants: list[Json]
    tried: int
    """In all of the entry's sweeps."""


def sweep(
    entry: str,
    *,
    sizes: Sequence[float | str] = (),
    signs: Sequence[int] = (),
    ranks: Sequence[int] = (),
    layers: Sequence[str] = (),
    workspace: Where = ".",
    device: str | None = None,
    progress: Progress | None = None,
) -> Swept:
    """Pre-test every combination of these, each beside one control. The entry itself is not changed."""
    with working_on(Bench(workspace, device, progress), entry) as [experiment]:
        experiment.require_draft("sweep")
        edit, settings = experiment.edit, settings_of(experiment)
        if set(signs) - {1, -1}:
            raise BadInput("A sign is 1 or -1.")
        axes = {"layers": layers, "rank": ranks, "sign": signs, "size": sizes}
        axes = {name: list(dict.fromkeys(values)) for name, values in axes.items() if values}
        changes = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
        if not axes or len(changes) > MOST_VARIANTS:
            raise BadInput(f"Give sizes, signs, ranks or layers that make 1 to {MOST_VARIANTS} variants.")
        variants = [_variant(edit, change) for change in changes]

        fits = _Fits(experiment, variants)
        same_source = isinstance(edit, Source) and all(
            getattr(edit, k) == getattr(settings, k) for k in ("transcripts", "tasks", "max_tokens")
        )
        read, beneath, rows = (
            fits.read if same_source else corpus(experiment, settings),
            champion(experiment),
            [],
        )
        for done, (change, variant) in enumerate(zip(changes, variants, strict=True)):
            experiment.bench.tell(f"Sweeping {experiment.name}", done, len(variants))
            arms, figures = fits.arms(variant)
            observed = observed_on(experiment, settings, read, beneath, arms, {})
            rows.append(_row(change, figures, pretest_result(observed, settings), observed["target"]))
        data = {"variants": rows, "transcripts": read.key, "tasks": sorted({*fits.read.tasks, *read.tasks})}
        experiment.record.append("sweep", data, read.written)
        return Swept(
            experiment.name,
            rows,
            sum(len(event.data["variants"]) for event in experiment.record.all("sweep")),
        )


def _variant(edit: Edit, change: Json) -> Edit:
    fields: dict[str, Any] = edit.model_dump() | {"controls": min(edit.controls, 1)}
    for name, value in change.items():
        if name == "sign":
            fields["gain"] = value * (abs(edit.gain) or 1)
        elif name not in fields:
            raise BadInput(f"The recipe {edit.recipe} has no {name} to sweep.")
        else:
            fields |= {name: value} | ({"largest": None} if name == "size" else {})
    try:
        return type(edit).model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(
            f"Cannot sweep {first['loc'][0]} {first['input']!r}: {first['msg'].removeprefix('Value error, ')}"
        ) from None


class _Fits:
    """Variants that differ only in dose share a fit, and all fits share one capture."""

    def __init__(self, experiment: Experiment, variants: list[Edit]) -> None:
        self.experiment, self.read = experiment, Corpus()
        self._fitted: dict[str, Directions] = {}
        if isinstance(edit := experiment.edit, Placed):
            from editledger.recipes.study import writers_of

            also = [
                w for v in variants if isinstance(v, Placed) and v.layers for w in writers_of(v, experiment.checkpoint)
            ]
            study, self.read = study_of(experiment, edit)
            self._study = replace(study, also=also)

    def arms(self, variant: Edit) -> tuple[Arms, Json]:
        checkpoint, directions = self.experiment.checkpoint, Directions()
        if isinstance(variant, Imported):
            arms = build_imported(
                read_lora(self.experiment.workspace.path(variant.adapter), checkpoint), variant, checkpoint
            )
        else:
            from editledger.recipes.catalogue import fit_recipe

            placed = variant.model_copy(update={"layers": variant.layers or self._study.edit.layers})
            if (key := placed.model_dump_json(include={"layers", "rank"})) not in self._fitted:
                self._fitted[key] = fit_recipe(replace(self._study, edit=placed), self.experiment.source).directions
            arms = build(directions := self._fitted[key], variant, checkpoint)
        return arms, check(arms, directions, variant, checkpoint)["edit"]


def _row(change: Json, figures: Json, result: Json, target: str | None) -> Json:
    def value(name: str) -> float | None:
        return float(result["measures"][name]["value"]) if name in result["measures"] else None

    return {
        "change": change,
        "size": figures["size"],
        "verdict": result["verdict"],
        "target_effect": value(f"{target or 'all'}.d_logp"),
        "damage": value("damage"),
        "worst_kl": value("worst_kl"),
        "worst_cell": result["details"]["worst_cell"],
    }
