"""Amplify what writers already write where the text closes, clear of what they write elsewhere."""

import torch
from torch import Tensor

from editledger.recipes.algebra import orthonormal, outside, rescale, top_directions, unit
from editledger.recipes.study import Diagnostics, Fit, Study
from editledger.schema.recipes import WriterSubspace


def fit(study: Study, edit: WriterSubspace) -> Fit:
    kinds = [kind for kind in (study.protocol.target, study.protocol.foil, *edit.guard) if kind]
    fitted, checked = study.points(*kinds), study.points(*kinds, split="check")
    points = fitted + checked
    target, foil = study.contrasts(points, "fit")
    held_target, held_foil = study.contrasts(points, "check")
    preserved = {kind: [i for i, point in enumerate(fitted) if point.kind == kind] for kind in edit.guard}
    held_preserved = [len(fitted) + i for i, point in enumerate(checked) if point.kind in edit.guard]
    outputs = study.outputs(points)

    directions, diagnostics = {}, Diagnostics()
    for writer in study.writers:
        writes = unit(outputs[writer.path])
        closing, going_on = target @ writes, foil @ writes
        contrast = closing - going_on  # one row a task
        guarded = [unit((closing + going_on).mean(0, keepdim=True))] if edit.guard_common else []
        guarded += [_summary(writes[rows], edit.guard[kind], kind) for kind, rows in preserved.items()]
        guard = orthonormal(torch.cat([writes[:0], *guarded]))

        top, energy = top_directions(outside(contrast, guard), edit.rank, "the tasks' contrasts")
        basis = torch.linalg.qr(outside(top, guard).T).Q.T
        weights = (energy / energy[0]).clamp(edit.floor, 1)
        directions[writer.path] = rescale(basis, weights, guard=guard, share=writer.share)

        held = held_target @ writes - held_foil @ writes
        diagnostics.sign_auc(writer, held @ basis.T @ (weights * (basis @ contrast.mean(0))))
        for name, subspace in (("leak", basis), ("leak_unguarded", top_directions(contrast, edit.rank)[0])):
            diagnostics.add(writer, name, (writes[held_preserved] @ subspace.T).norm(dim=1), rms=True)
    counts = {
        "fit_contrasts": len(target),
        "check_contrasts": len(held_target),
        "guard_directions": len(guard),
    }
    return Fit(directions, diagnostics.means() | counts)


def _summary(writes: Tensor, how: int | str, kind: str) -> Tensor:
    if isinstance(how, str):
        return unit(writes.mean(0, keepdim=True))
    return top_directions(writes, how, f"the {kind!r} positions")[0]
