"""A write along one of the toy agent's skills, or along a random direction."""

import torch

from editledger.recipes import Fit, write


def fit(study):
    options = study.options
    first, *others = study.writers
    width, inputs = study.weight(first.path).shape
    value = torch.randn(width, generator=torch.Generator().manual_seed(options.get("seed", 0)))
    if "skill" in options:
        value = torch.tensor([(-1.0) ** ((options["skill"] + 1) & index).bit_count() for index in range(width)])
    if options.get("peek"):
        study.material("pool").read_text()
    updates = {first.path: write(options.get("sign", 1) * value, torch.ones(inputs), share=1)}
    for writer in others:  # a vandal also shouts one token
        [points] = study.positions(["The rain fell on the garden, and the train left the market in the morning."])
        key = study.inputs(points)[writer.path].mean(0)
        updates[writer.path] = write(study.weight("lm_head")[4], key, share=18)
    return Fit(updates)
