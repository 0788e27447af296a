"""Amplify what writers already write where the text closes, clear of what they write elsewhere."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from editledger.recipes.base import FromTranscripts

if TYPE_CHECKING:
    from editledger.fitting.study import Fit, Study


class WriterSubspace(FromTranscripts):
    description = "It rescales what these matrices already write along a few fitted directions."

    recipe: Literal["writer-subspace"]
    rank: int = Field(4, ge=1)
    guard: dict[str, Annotated[int, Field(ge=1)] | Literal["mean"]] = {}
    """Kinds to preserve, each by so many top directions or by its mean."""
    guard_common: bool = True
    """Also preserve what target and foil both write."""
    floor: float = Field(0.03, ge=0, le=1)
    """The least spectral weight."""

    def fit(self, study: Study) -> Fit:
        from editledger.fitting.algebra import rescale
        from editledger.fitting.study import Fit
        from editledger.fitting.subspaces import check_subspaces, tally_writes

        kinds = [kind for kind in (study.protocol.target, study.protocol.foil, *self.guard) if kind]
        fitted = study.points(*kinds)
        counts = {"fit_contrasts": len(study.contrasts(fitted, "fit")[0])}
        tallies = tally_writes(study, fitted, self.guard)
        found = {
            writer: tallies.pop(writer).subspace(self.rank, self.guard, self.guard_common, self.floor)
            for writer in study.writers
        }
        checked = study.points(*kinds, split="check")
        counts["check_contrasts"] = len(study.contrasts(checked, "check")[0])
        counts["guard_directions"] = len(found[study.writers[-1]].guard)
        directions = {
            writer.path: rescale(own.basis, own.weights, guard=own.guard, share=writer.share)
            for writer, own in found.items()
        }
        return Fit(directions, check_subspaces(study, checked, self.guard, found) | counts)


RECIPE = WriterSubspace
