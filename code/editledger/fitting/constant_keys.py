"""Keys that give 1 at every position, through which a matrix with no bias can add a fixed vector."""

from collections.abc import Sequence

import torch
from torch import Tensor

from editledger.fitting.algebra import ridge
from editledger.fitting.moments import own_samples
from editledger.fitting.study import Study
from editledger.formats.tasks import Task
from editledger.models.tokens import Ids

_SAMPLED_TOKENS = 6000
_MOST_PROMPTS = 64
_RIDGE = 0.1
_KEPT_BACK = 8
"""One sequence in so many."""


def constant_keys(study: Study, paths: Sequence[str], prompts: Sequence[Ids]) -> tuple[dict[str, Tensor], float]:
    """By matrix, and the RMS of their errors on sequences that were kept back."""
    sequences = [*prompts[:: len(prompts) // _MOST_PROMPTS + 1], *_samples(study)]
    held = torch.tensor([number % _KEPT_BACK == 1 for number, tokens in enumerate(sequences) for _ in tokens])
    inputs = study.everywhere(sequences, paths, "input")
    keys, errors = {}, []
    for path in paths:
        reads = inputs.pop(path).double()
        key = ridge(reads[~held], reads.new_ones(len(reads) - int(held.sum())), _RIDGE)
        keys[path] = key / (reads[~held] @ key).mean()  # which undoes the ridge's shrinking
        errors.append(reads[held] @ keys[path] - 1)
    return keys, float(torch.cat(errors).square().mean().sqrt())


def _samples(study: Study) -> list[Ids]:
    """Where the base has a chat template, every other one stands as a reply."""
    samples = own_samples(study, _SAMPLED_TOKENS)
    if not study.tokenizer.chat_template:
        return samples
    [asking] = study.engine.tokens.prompts([Task(prompt="Write a few sentences.")])
    return [asking + tokens[1:] if number % 2 else tokens for number, tokens in enumerate(samples)]
