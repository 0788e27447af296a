"""A block's experts, seen as one linear matrix whose input is their routed activations side by side."""

from typing import Any

import torch
from torch import Tensor

from editledger.errors import BadInput


def routed_input(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """[tokens, experts x width]: a chosen expert's activation times its routing weight, and zero for the others."""
    down = experts.down_proj if experts.is_transposed else experts.down_proj.mT
    count, width, _ = down.shape
    routed = hidden.new_zeros(len(hidden), count, width)
    for expert in chosen.unique().tolist():
        if expert < count:  # a higher number stands for no expert
            tokens, choice = torch.where(chosen == expert)
            activation = _activation(experts, expert, hidden[tokens]) * weights[tokens, choice, None]
            routed[:, expert].index_add_(0, tokens, activation.to(routed.dtype))  # a token may choose it twice
    return routed.flatten(1)


def require_linear(path: str, experts: Any) -> None:
    """transformers' own attributes are read here, so their meaning is checked on one token before it is trusted."""
    try:
        down = experts.down_proj if experts.is_transposed else experts.down_proj.mT
        hidden = torch.linspace(-1, 1, down.shape[2], device=down.device).to(down.dtype)[None]
        chosen = torch.tensor([[0, len(down) - 1]], device=down.device)
        weights = hidden.new_tensor([[0.75, 0.25]])
        routed = routed_input(experts, hidden, chosen, weights).view(down.shape[:2])
        ours = routed[chosen[0]].view(1, -1) @ down[chosen[0]].flatten(0, 1)
        if experts.has_bias:
            ours = ours + weights @ experts.down_proj_bias[chosen[0]]
        theirs = experts(hidden, chosen, weights)
        agree = (ours - theirs).float().norm() <= 0.05 * theirs.float().norm()
    except (AttributeError, IndexError, RuntimeError, TypeError):
        agree = False
    if not agree:
        raise BadInput(f'The experts at {path} are not a weighted sum of MLPs. Take "experts" out of `writers`.')


def _activation(experts: Any, expert: int, x: Tensor) -> Tensor:
    name = "gate_up_proj" if experts.has_gate else "up_proj"
    weight = getattr(experts, name)[expert]
    up = x @ (weight if experts.is_transposed else weight.T)
    if experts.has_bias:
        up = up + getattr(experts, f"{name}_bias")[expert]
    activation: Tensor = experts._apply_gate(up) if experts.has_gate else experts.act_fn(up)
    return activation
