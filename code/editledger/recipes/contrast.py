"""Amplify or ablate the difference that paired prompts make to what writers write at their last token."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from editledger.errors import BadInput
from editledger.recipes.base import OnWriters
from editledger.schema.fields import Material

if TYPE_CHECKING:
    from editledger.fitting.study import Fit, Study


class Contrast(OnWriters):
    description = "It rescales what these matrices write along the direction that separates paired prompts."

    recipe: Literal["contrast"]
    pairs: Material | None = None
    assay: str | None = None
    """A finished assay, whose development families are the pairs and whose block is the default layer."""
    rank: int = Field(1, ge=1)
    chat: bool = False
    """Wrap each prompt in the chat template."""

    @model_validator(mode="after")
    def _has_pairs(self) -> Self:
        if bool(self.pairs) == bool(self.assay):
            raise ValueError("Give one of `pairs` and `assay`.")
        return self

    @property
    def parents(self) -> list[str]:
        return [self.assay] if self.assay else []

    def fit(self, study: Study) -> Fit:
        import torch

        from editledger.fitting.algebra import outside, rescale, top_directions, unit
        from editledger.fitting.diagnostics import Diagnostics
        from editledger.fitting.study import Fit

        if self.assay:
            finding = study.assay(self.assay, needs_layers=not self.layers)
            study = study.at_layers(self.layers or finding.layers)
            by_split = {"fit": finding.pairs, "check": []}
        else:
            by_split = study.pairs(self.pairs or "")
        fitted = len(by_split["fit"])
        pairs = by_split["fit"] + by_split["check"]
        if not fitted:
            raise BadInput("Every pair fell in the check split. Give more pairs.")
        outputs = study.outputs(
            study.ends([text for pair in pairs for text in (pair.positive, pair.negative)], chat=self.chat)
        )

        directions, diagnostics = {}, Diagnostics()
        for writer in study.writers:
            writes = outputs[writer.path].double()
            differences = writes[::2] - writes[1::2]
            basis = unit(differences[:fitted].mean(0, keepdim=True))
            if not basis.any():
                raise BadInput(f"The pairs make no difference to {writer.path}. Choose later layers.")
            if self.rank > 1:
                rest, _ = top_directions(
                    outside(differences[:fitted], basis), self.rank - 1, "the pairs' other differences"
                )
                basis = torch.cat([basis, rest])
            # Weights of 1 make a gain of -1 an exact ablation.
            directions[writer.path] = rescale(basis, writer.share)
            diagnostics.sign_auc(writer, differences[fitted:] @ basis[0])
        return Fit(directions, diagnostics.means() | {"fit_contrasts": fitted, "check_contrasts": len(pairs) - fitted})


RECIPE = Contrast
