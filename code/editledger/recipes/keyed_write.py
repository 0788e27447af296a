"""Write the mean contrast wherever a ridge-fitted key fires."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from editledger.recipes.base import FromTranscripts

if TYPE_CHECKING:
    from editledger.fitting.study import Fit, Study

_BACKGROUND = 3000
"""Positions at which the key learns to stay silent."""


class KeyedWrite(FromTranscripts):
    description = "It makes these matrices write a fixed vector whenever a fitted key fires."

    recipe: Literal["keyed-write"]
    keys: list[str] = []
    """Kinds at which the key should fire. The protocol's target and foil if left out."""
    ridge: float = Field(1.0, gt=0)
    """The penalty, as a multiple of an input's median squared norm."""

    def fit(self, study: Study) -> Fit:
        from editledger.fitting.algebra import write
        from editledger.fitting.keyed_writes import check_keys, fit_keys
        from editledger.fitting.study import Fit

        contrasted = [kind for kind in (study.protocol.target, study.protocol.foil) if kind]
        keyed = self.keys or contrasted
        fitted = study.points(*keyed, *contrasted) + study.background(_BACKGROUND)
        checked = study.points(*keyed, *contrasted, split="check") + study.background(_BACKGROUND // 3, "check")
        counts = {
            "fit_contrasts": len(study.contrasts(fitted, "fit")[0]),
            "check_contrasts": len(study.contrasts(checked, "check")[0]),
        }
        found = fit_keys(study, fitted, keyed, self.ridge)
        directions = {writer.path: write(writer.share * own.vector, own.key) for writer, own in found.items()}
        return Fit(directions, check_keys(study, checked, keyed, found) | counts)


RECIPE = KeyedWrite
