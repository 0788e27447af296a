"""Add a vector to the residual stream at chosen layers, as in contrastive activation addition."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Self

from pydantic import model_validator

from editledger.errors import BadInput
from editledger.recipes.base import Contrasted
from editledger.schema.fields import Layers, Material

if TYPE_CHECKING:
    from editledger.adapters.directions import Solution
    from editledger.adapters.factors import Adapter
    from editledger.fitting.study import Fit, Study
    from editledger.models.checkpoint import Checkpoint
    from editledger.models.stored import Array


class Steering(Contrasted):
    description = "It makes these matrices add a steering vector, about equally at every position."

    recipe: Literal["steering"]
    layers: Layers | None = None
    """The blocks to whose outputs it adds. If left out, the middle one, or those that a `vector` file names."""
    method: Literal["mean", "principal"] = "mean"
    """The difference of the two sets' means, or its part along the differences' strongest direction."""
    vector: Material | None = None
    """In place of prompts: a safetensors file or a GGUF control vector."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.has_prompts == bool(self.vector):
            raise ValueError("Give one of `pairs`, `positive` with `negative`, `assay` and `vector`.")
        return self

    def check(self, checkpoint: Checkpoint) -> list[str]:
        for layer in self.layers or ():
            _writer(checkpoint, layer)
        return []

    def fit(self, study: Study) -> Fit:
        import torch

        from editledger.adapters.control_vectors import read_vectors
        from editledger.fitting.algebra import as_array, write
        from editledger.fitting.constant_keys import constant_keys
        from editledger.fitting.contrasts import sides_of
        from editledger.fitting.study import Fit

        checkpoint = study.checkpoint
        prompts, diagnostics = [], {}
        if self.vector:
            given = read_vectors(study.sources.material(self.vector), self.layers, checkpoint)
            vectors = {layer: torch.from_numpy(vector).double() for layer, vector in given.items()}
        else:
            sides = sides_of(self, study)
            states = sides.states(study, self.layers or [checkpoint.layers // 2])
            vectors = {layer: own.shift(principal=self.method == "principal") for layer, own in states.items()}
            diagnostics = states[max(states)].diagnostics(vectors[max(states)])
            prompts = [point.call.tokens for point in (*sides.positive["fit"], *sides.negative["fit"])]

        by_path = {_writer(checkpoint, layer): vector for layer, vector in vectors.items()}
        for path, vector in by_path.items():
            width = checkpoint.matrix(path).shape[0]
            if vector.shape != (width,):
                raise BadInput(
                    f"{self.vector} has a vector of shape {list(vector.shape)}, and this base needs {width}."
                )
        keys, error = constant_keys(study, list(by_path), prompts)
        keys = {path: key / _multiplier(checkpoint) for path, key in keys.items()}
        return Fit(
            {path: write(vector, keys[path]) for path, vector in by_path.items()},
            diagnostics | {"key_error": error},
            tensors={path: as_array(key) for path, key in keys.items()},
        )

    def vectors(self, solution: Solution, arm: Adapter) -> dict[int, Array]:
        """By layer, what an arm adds to the stream wherever its key gives exactly 1."""
        from editledger.models import exact
        from editledger.models.architectures import layer_of

        vectors = {}
        for path, factors in arm.items():
            key = solution.tensors[path][None]
            strength = exact.inner(factors.a, key)[0, 0] / exact.sum_of_squares(key)
            vectors[layer_of(path) or 0] = strength * factors.b[:, 0]
        return vectors


def _writer(checkpoint: Checkpoint, layer: int) -> str:
    architecture = checkpoint.architecture
    path = architecture.writer(layer, "mlp")
    if architecture.site(layer, "mlp") != path:
        raise BadInput(
            f"In layer {layer} of this base a norm or a mixture of experts follows the MLP's matrix, so no adapter can "
            "add a fixed vector to the stream. Use `ablation`, whose positive gain amplifies a direction."
        )
    return path


def _multiplier(checkpoint: Checkpoint) -> float:
    """Granite scales each write as it joins the stream."""
    return float(checkpoint.text_config.get("residual_multiplier") or 1)


RECIPE = Steering
