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
        import torch

        from editledger.fitting.algebra import ridge, write
        from editledger.fitting.diagnostics import Diagnostics
        from editledger.fitting.study import Fit

        contrasted = [kind for kind in (study.protocol.target, study.protocol.foil) if kind]
        keyed = self.keys or contrasted
        fitted = study.points(*keyed, *contrasted) + study.background(_BACKGROUND)
        points = fitted + study.points(*keyed, *contrasted, split="check") + study.background(_BACKGROUND // 3, "check")
        target, foil = study.contrasts(points, "fit")
        held_target, held_foil = study.contrasts(points, "check")
        firing = {(id(point.call), point.position) for point in points if point.kind in keyed}
        fires = torch.tensor([(id(point.call), point.position) in firing for point in points])
        captured = study.capture(points, "input", "output")

        directions, diagnostics = {}, Diagnostics()
        for writer in study.writers:
            reads, writes = (captured[side][writer.path].double() for side in ("input", "output"))
            key = ridge(reads[: len(fitted)], fires[: len(fitted)].double(), self.ridge)
            vector = (target @ writes - foil @ writes).mean(0)
            directions[writer.path] = write(writer.share * vector, key)

            fired, should = reads[len(fitted) :] @ key, fires[len(fitted) :]
            diagnostics.add(writer, "key_on_target", fired[should])
            diagnostics.add(writer, "key_elsewhere", fired[~should], rms=True)
            diagnostics.sign_auc(writer, (held_target @ writes - held_foil @ writes) @ vector)
        return Fit(
            directions, diagnostics.means() | {"fit_contrasts": len(target), "check_contrasts": len(held_target)}
        )


RECIPE = KeyedWrite
