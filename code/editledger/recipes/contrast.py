"""Amplify or ablate the difference that paired prompts make to what writers write at their last token."""

import torch

from editledger.errors import BadInput
from editledger.recipes.algebra import outside, rescale, top_directions, unit
from editledger.recipes.study import Diagnostics, Fit, Study
from editledger.schema.recipes import Contrast


def fit(study: Study, edit: Contrast) -> Fit:
    fitted, pairs = len(study.pairs["fit"]), study.pairs["fit"] + study.pairs["check"]
    if not fitted:
        raise BadInput("Every pair fell in the check split. Give more pairs.")
    outputs = study.outputs(
        study.ends([text for pair in pairs for text in (pair.positive, pair.negative)], chat=edit.chat)
    )

    directions, diagnostics = {}, Diagnostics()
    for writer in study.writers:
        writes = outputs[writer.path].double()
        differences = writes[::2] - writes[1::2]
        basis = unit(differences[:fitted].mean(0, keepdim=True))
        if not basis.any():
            raise BadInput(f"The pairs make no difference to {writer.path}. Choose later layers.")
        if edit.rank > 1:
            rest, _ = top_directions(
                outside(differences[:fitted], basis), edit.rank - 1, "the pairs' other differences"
            )
            basis = torch.cat([basis, rest])
        # Weights of 1 make a gain of -1 an exact ablation.
        directions[writer.path] = rescale(basis, writer.share)
        diagnostics.sign_auc(writer, differences[fitted:] @ basis[0])
    return Fit(directions, diagnostics.means() | {"fit_contrasts": fitted, "check_contrasts": len(pairs) - fitted})
