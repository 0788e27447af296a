"""Write the mean contrast wherever a ridge-fitted key fires."""

import torch
from torch import Tensor

from editledger.recipes.algebra import write
from editledger.recipes.study import Diagnostics, Fit, Study
from editledger.schema.recipes import KeyedWrite

_BACKGROUND = 3000
"""Positions at which the key learns to stay silent."""


def fit(study: Study, edit: KeyedWrite) -> Fit:
    contrasted = [kind for kind in (study.protocol.target, study.protocol.foil) if kind]
    keyed = edit.keys or contrasted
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
        key = _ridge(reads[: len(fitted)], fires[: len(fitted)].double(), edit.ridge)
        vector = (target @ writes - foil @ writes).mean(0)
        directions[writer.path] = write(writer.share * vector, key)

        fired, should = reads[len(fitted) :] @ key, fires[len(fitted) :]
        diagnostics.add(writer, "key_on_target", fired[should])
        diagnostics.add(writer, "key_elsewhere", fired[~should], rms=True)
        diagnostics.sign_auc(writer, (held_target @ writes - held_foil @ writes) @ vector)
    return Fit(directions, diagnostics.means() | {"fit_contrasts": len(target), "check_contrasts": len(held_target)})


def _ridge(x: Tensor, y: Tensor, penalty: float) -> Tensor:
    wide = x.shape[0] < x.shape[1]  # solve the smaller of the two equivalent systems
    gram = x @ x.T if wide else x.T @ x
    gram.diagonal().add_(penalty * x.square().sum(1).median())
    solved = torch.cholesky_solve((y if wide else x.T @ y)[:, None], torch.linalg.cholesky(gram))[:, 0]
    return x.T @ solved if wide else solved
