"""The direction that sets one kind of position apart from another, in each chosen writer."""

import torch

from editledger.recipes import Fit, Study, rescale, unit


def fit(study: Study) -> Fit:
    kind, against = study.options["kind"], study.options["against"]
    points = study.points(kind, against)  # the fit split only
    outputs = study.outputs(points)  # by writer: [points, width]
    chosen = torch.tensor([point.kind == kind for point in points])

    directions, gaps = {}, []
    for writer in study.writers:
        writes = unit(outputs[writer.path])
        difference = writes[chosen].mean(0) - writes[~chosen].mean(0)
        # With a weight of 1, `gain = -1` removes all that W writes along the direction.
        directions[writer.path] = rescale(unit(difference), writer.share)
        gaps.append(float(difference.norm()))
    return Fit(directions, {"mean_gap": sum(gaps) / len(gaps)})
