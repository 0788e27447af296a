"""Remove a direction of the residual stream from every writer (Arditi and others, 2024)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from editledger.recipes.base import Contrasted, OnWriters, WithPlacebos

if TYPE_CHECKING:
    from editledger.adapters.build import Arms
    from editledger.adapters.directions import Solution
    from editledger.adapters.placebos import Draw, Shapes
    from editledger.fitting.study import Fit, Study
    from editledger.models.stored import Array
    from editledger.models.tokens import Ids

_USUAL_DEPTH = 0.6


class Ablation(OnWriters, Contrasted, WithPlacebos):
    description = "It rescales what all these matrices write along one subspace, which separates two sets of prompts."
    rounded = False

    recipe: Literal["ablation"]
    source_layer: int | None = Field(None, ge=0)
    """The block whose output gives the direction. If left out, the assay's strongest, or 60% of the way up."""
    rank: int = Field(1, ge=1)
    spare_negative: bool = False
    """Keep the direction orthogonal to the negative prompts' mean state."""
    gain: float = -1.0
    """What is written along the direction is multiplied by 1 + gain, so -1 removes it."""

    @model_validator(mode="after")
    def _has_prompts(self) -> Self:
        if not self.has_prompts:
            raise ValueError("Give `pairs`, or `positive` and `negative`, or an `assay`.")
        return self

    def fit(self, study: Study) -> Fit:
        import numpy as np

        from editledger.adapters.directions import Direction
        from editledger.fitting.algebra import as_array, unit
        from editledger.fitting.contrasts import sides_of
        from editledger.fitting.norms import gain_after
        from editledger.fitting.study import Fit

        layer = self._source(study)
        states = sides_of(self, study).states(study, [layer])[layer]
        spared = unit(states.negative.mean(0, keepdim=True)) if self.spare_negative else states.negative[:0]
        basis = states.basis(self.rank, spared)

        tensors = {"basis": as_array(basis), "spared": as_array(spared), "layer": np.array([layer], np.float32)}
        directions = {}
        for writer in study.writers:
            gain = gain_after(study, writer)
            if gain is not None:
                tensors[f"gain {writer.path}"] = as_array(gain)
            own = _before_norm(tensors["basis"], tensors, writer.path).astype(np.float32)
            directions[writer.path] = Direction(own, np.full(len(own), writer.share, np.float32))
        return Fit(directions, states.diagnostics(basis[0]) | {"source_layer": layer}, tensors=tensors)

    def _source(self, study: Study) -> int:
        if self.source_layer is not None:
            return self.source_layer
        if self.assay:
            return int(study.assay(self.assay).sites[0].split(".")[1])
        return int(_USUAL_DEPTH * study.checkpoint.layers)

    def placebo_shapes(self, study: Study, solution: Solution, inputs: list[Ids], seed: str) -> Shapes:
        from editledger.adapters.placebos import mixes_of

        layer = int(solution.tensors["layer"][0])
        states = study.residual(study.after_the_first(inputs), [layer])[layer]
        return {"stream": mixes_of(states.float().numpy(), self.rank, seed)}

    def placebos(self, draw: Draw) -> Arms:
        """Each removes, from the same writers, one random mix of the real states at the source layer."""
        from editledger.adapters.placebos import mixed_bases, on_each

        tensors, directions = draw.solution.tensors, draw.solution.directions
        seeds = [f"{draw.seed} {arm}" for arm in draw.arms]
        drawn = mixed_bases(self.rank, tensors["spared"], draw.shapes["stream"], seeds)
        bases = {path: [_before_norm(basis, tensors, path) for basis in drawn] for path in directions}
        return on_each(directions, bases, self, draw.checkpoint, draw.arms)


def _before_norm(basis: Array, tensors: dict[str, Array], path: str) -> Array:
    """What a writer must not write, so that nothing along the basis is left after its norm: r·(g*z) = (g*r)·z."""
    from editledger.models import exact

    gain = tensors.get(f"gain {path}")
    return basis if gain is None else exact.extend_basis(basis[:0], basis * gain)


RECIPE = Ablation
