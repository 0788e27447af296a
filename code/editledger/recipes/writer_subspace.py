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
        import torch

        from editledger.fitting.algebra import orthonormal, outside, rescale, summary, top_directions, unit
        from editledger.fitting.diagnostics import Diagnostics
        from editledger.fitting.study import Fit

        kinds = [kind for kind in (study.protocol.target, study.protocol.foil, *self.guard) if kind]
        fitted, checked = study.points(*kinds), study.points(*kinds, split="check")
        points = fitted + checked
        target, foil = study.contrasts(points, "fit")
        held_target, held_foil = study.contrasts(points, "check")
        preserved = {kind: [i for i, point in enumerate(fitted) if point.kind == kind] for kind in self.guard}
        held_preserved = [len(fitted) + i for i, point in enumerate(checked) if point.kind in self.guard]
        outputs = study.outputs(points)

        directions, diagnostics = {}, Diagnostics()
        for writer in study.writers:
            writes = unit(outputs[writer.path])
            closing, going_on = target @ writes, foil @ writes
            contrast = closing - going_on  # one row a task
            guarded = [unit((closing + going_on).mean(0, keepdim=True))] if self.guard_common else []
            guarded += [summary(writes[rows], self.guard[kind], kind) for kind, rows in preserved.items()]
            guard = orthonormal(torch.cat([writes[:0], *guarded]))

            top, energy = top_directions(outside(contrast, guard), self.rank, "the tasks' contrasts")
            basis = torch.linalg.qr(outside(top, guard).T).Q.T
            weights = (energy / energy[0]).clamp(self.floor, 1)
            directions[writer.path] = rescale(basis, weights, guard=guard, share=writer.share)

            held = held_target @ writes - held_foil @ writes
            diagnostics.sign_auc(writer, held @ basis.T @ (weights * (basis @ contrast.mean(0))))
            for name, subspace in (("leak", basis), ("leak_unguarded", top_directions(contrast, self.rank)[0])):
                diagnostics.add(writer, name, (writes[held_preserved] @ subspace.T).norm(dim=1), rms=True)
        counts = {
            "fit_contrasts": len(target),
            "check_contrasts": len(held_target),
            "guard_directions": len(guard),
        }
        return Fit(directions, diagnostics.means() | counts)


RECIPE = WriterSubspace
