"""Write facts into MLPs: ROME and MEMIT (Meng and others, 2022 and 2023), AlphaEdit (Fang and others, 2025)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from editledger.errors import BadInput
from editledger.recipes.base import Factored, WithPlacebos
from editledger.schema.fields import Layers, Material

if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path

    from editledger.adapters.build import Arms
    from editledger.adapters.directions import Solution
    from editledger.adapters.factors import Adapter
    from editledger.adapters.placebos import Draw
    from editledger.fitting.study import Fit, Study
    from editledger.models.checkpoint import Checkpoint

_MOST_LAYERS = 5
_TOKENS_PER_INPUT = 4
_ALPHAEDIT_PENALTY = 10


class Facts(Factored, WithPlacebos):
    description = "It makes these matrices write each fact's value when they read its subject."

    recipe: Literal["facts"]
    facts: Material
    method: Literal["memit", "rome", "alphaedit"] = "memit"
    layers: Layers | None = None
    """If left out, up to five that end a third of the way up. ROME takes one."""
    text: Material | None = None
    """Ordinary text, for the second moments. The base's own samples if left out."""
    sampled_tokens: int | None = Field(None, ge=1)
    """How many, without a `text`. Four for each input of the matrix if left out."""
    ridge: float = Field(0.01, ge=0)
    """MEMIT and ROME: added to the moments' diagonal, as a share of its mean."""
    preservation: float | None = Field(None, gt=0)
    """MEMIT: the moments' weight, the MLP's width if left out. AlphaEdit: the update's penalty, 10 if left out."""
    null_threshold: float = Field(0.02, gt=0)
    """AlphaEdit: the eigenvalue of the moments below which a direction counts as unused."""
    steps: int = Field(20, ge=1)
    """The most gradient steps for a value."""
    clamp: float | None = Field(None, gt=0)
    """The longest value, as a multiple of what it is added to: 0.75 of a block's output, or 4 of an MLP's."""
    essence: float = Field(0.0625, ge=0)
    """The weight of keeping what follows "SUBJECT is a"."""

    def check(self, checkpoint: Checkpoint) -> list[str]:
        self._paths(checkpoint)
        return []

    def check_files(self, material: Callable[[str], Path]) -> None:
        from editledger.formats.facts import read_facts

        read_facts(material(self.facts))

    def _paths(self, checkpoint: Checkpoint) -> list[str]:
        architecture = checkpoint.architecture
        last = checkpoint.layers // 3
        layers = sorted(set(self.layers or range(max(checkpoint.layers // 6, last - _MOST_LAYERS + 1), last + 1)))
        paths = [architecture.writer(layer, "mlp") for layer in layers]
        if layers[-1] == checkpoint.layers - 1:
            raise BadInput("Nothing reads what the last layer writes at a subject. Choose earlier `layers`.")
        if not self._at_the_writer(checkpoint, layers[-1]):
            return paths
        if self.layers and len(layers) > 1:
            why = "ROME edits one layer" if self.method == "rome" else "A norm follows each MLP of this base"
            raise BadInput(f"{why}, so a value cannot be spread over {len(layers)} layers. Give `layers` only one.")
        return paths[-1:]

    def _at_the_writer(self, checkpoint: Checkpoint, layer: int) -> bool:
        """Whether values are added to the MLP's output. MEMIT adds them to the stream, unless a norm is in between."""
        return self.method == "rome" or checkpoint.architecture.site(layer, "mlp").endswith("norm")

    def fit(self, study: Study) -> Fit:
        import numpy as np

        from editledger.fitting import rewriting
        from editledger.fitting.associations import Statement, ValueSearch
        from editledger.fitting.moments import moments_of
        from editledger.fitting.study import Fit

        facts = list({fact.prompt: fact for fact in study.facts(self.facts)}.values())
        statements = [Statement.of(study, fact) for fact in facts]
        layers = study.with_layers(self._paths(study.checkpoint))
        path, layer = list(layers.items())[-1]
        width = study.checkpoint.matrix(path).shape[1]
        moments = moments_of(study, list(layers), self.text, self.sampled_tokens or _TOKENS_PER_INPUT * width)
        if self.method == "alphaedit":
            metrics = {own: rewriting.null_space(moments.pop(own), self.null_threshold) for own in layers}
            penalty = self.preservation or _ALPHAEDIT_PENALTY
        else:
            metrics = {own: rewriting.whitening(moments.pop(own), self.ridge) for own in layers}
            penalty = self.preservation or width

        site, clamp = (path, 4) if self._at_the_writer(study.checkpoint, layer) else (study.block(layer), 0.75)
        search = ValueSearch(site, self.steps, self.clamp or clamp, self.essence)
        if self.method == "rome":
            update = rewriting.one_by_one(study, statements, search, metrics[path])
        else:
            update = rewriting.all_at_once(study, statements, search, metrics, penalty)

        tensors = {f"keys {own}": update[own].a for own in update} | {f"values {own}": update[own].b for own in update}
        _, targets = np.unique([fact.target for fact in facts], return_inverse=True)
        return Fit({}, {"facts": len(facts)}, tensors=tensors | {"targets": targets.astype(np.float32)})

    def update(self, solution: Solution, checkpoint: Checkpoint) -> Adapter:
        from editledger.adapters.factors import Factors

        tensors = solution.tensors
        paths = [path for path in checkpoint.block_weights if f"keys {path}" in tensors]
        return {path: Factors(tensors[f"keys {path}"], tensors[f"values {path}"]) for path in paths}

    def placebos(self, draw: Draw) -> Arms:
        """Each subject gets another fact's value. Where there are too few such orders, rows are permuted instead."""
        from editledger.adapters.factors import Factors
        from editledger.adapters.placebos import reassignments, shuffled

        orders = reassignments(draw.solution.tensors["targets"], draw.seed, len(draw.arms))
        drawn = {
            arm: {path: Factors(own.a, own.b[:, order]) for path, own in draw.edit.items()}
            for arm, order in zip(draw.arms, orders, strict=False)
        }
        return drawn | shuffled(draw.edit, draw.seed, draw.arms[len(orders) :])


RECIPE = Facts
