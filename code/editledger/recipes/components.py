"""Scale or remove chosen heads and neurons."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from editledger.errors import BadInput
from editledger.recipes.base import Factored, WithPlacebos
from editledger.schema.fields import written_as

if TYPE_CHECKING:
    from editledger.adapters.build import Arms
    from editledger.adapters.components import Component
    from editledger.adapters.directions import Solution
    from editledger.adapters.factors import Adapter
    from editledger.adapters.placebos import Draw
    from editledger.fitting.study import Fit, Study
    from editledger.models.checkpoint import Checkpoint


def _quoted(written: Any) -> Any:
    if isinstance(written, int | float):
        raise ValueError(f'Write it in quotes, as "{written}": as numbers, 9.1 and 9.10 are the same.')
    return written


_Part = Annotated[
    str, BeforeValidator(_quoted), written_as(r"\d{1,4}\.\d{1,7}", 'a layer and a number in it, as "9.6"')
]


class Components(Factored, WithPlacebos):
    description = "It rescales all that chosen heads or neurons write."

    recipe: Literal["components"]
    heads: list[_Part] = []
    """Each as "layer.head", counted from 0."""
    neurons: list[_Part] = []
    """Each as "layer.neuron": an input of the MLP's down projection."""
    assay: str | None = None
    """A finished assay, whose selected sites are the components."""
    gain: float = -1.0
    """What they write is multiplied by 1 + gain, so -1 removes them."""

    @model_validator(mode="after")
    def _names_components(self) -> Self:
        if bool(self.heads or self.neurons) == bool(self.assay):
            raise ValueError("Give `heads` or `neurons`, or else an `assay`.")
        return self

    @property
    def parents(self) -> list[str]:
        return [self.assay] if self.assay else []

    def fit(self, study: Study) -> Fit:
        import numpy as np

        from editledger.adapters.components import Anatomy, as_table
        from editledger.fitting.study import Fit

        sites = [f"head.{head}" for head in self.heads] + [f"neuron.{neuron}" for neuron in self.neurons]
        if self.assay:
            finding = study.assay(self.assay)
            sites = finding.sites
            # The placebos are then as strong as the edit on inputs like those that it is meant for.
            study.note(study.ends([pair.positive for pair in finding.pairs]))
        if not sites:
            raise BadInput(f"{self.assay} selected no site. Give `heads` or `neurons`.")
        named = sorted(set(map(self._component, sites)), key=lambda own: (own.layer, own.kind, own.number or 0))
        chosen = [own for own in named if own.number is None or own._replace(number=None) not in named]

        heads = getattr(study.engine.model.config.get_text_config(), "num_attention_heads", None) or 0
        anatomy = Anatomy(study.checkpoint, heads)
        for component in chosen:
            anatomy.require(component)
        return Fit({}, tensors={"components": as_table(chosen), "heads": np.array([heads], np.float32)})

    def _component(self, site: str) -> Component:
        from editledger.adapters.components import Component

        part, *numbers = site.split(".")
        if part == "block":
            raise BadInput(
                f"{self.assay} selected {site}, a state of the residual stream and no component. "
                'Patch "head", "attn" or "mlp" sites, or use the recipe `ablation`.'
            )
        return Component("attn" if part in ("head", "attn") else "mlp", *map(int, numbers))

    def update(self, solution: Solution, checkpoint: Checkpoint) -> Adapter:
        from editledger.adapters.components import Anatomy, from_table

        anatomy = Anatomy(checkpoint, int(solution.tensors["heads"][0]))
        return anatomy.update(from_table(solution.tensors["components"]))

    def placebos(self, draw: Draw) -> Arms:
        """Other components. Two equal placebos would count twice in the ranking, so shuffles fill any shortfall."""
        from editledger.adapters.components import Anatomy, from_table
        from editledger.adapters.factors import scaled
        from editledger.adapters.placebos import shuffled

        tensors = draw.solution.tensors
        anatomy = Anatomy(draw.checkpoint, int(tensors["heads"][0]))
        others = anatomy.others(from_table(tensors["components"]), draw.seed, len(draw.arms))
        sign = -1 if self.gain < 0 else 1
        drawn = {arm: scaled(anatomy.update(own), sign) for arm, own in zip(draw.arms, others, strict=False)}
        return drawn | shuffled(draw.edit, draw.seed, draw.arms[len(others) :])


RECIPE = Components
