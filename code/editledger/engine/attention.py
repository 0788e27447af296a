"""The attention that transformers' blocks call. It hands over to whichever scheduler is running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

NAME = "editledger"

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Query, keys, values and an additive mask to the attention's output."""
Scheduler = Callable[[int, Tensor, Tensor, Tensor, Kernel], Tensor]
"""A layer and its new query, key and value [batch, heads, tokens, size] to [batch, tokens, heads, size]."""

_running: ContextVar[Scheduler] = ContextVar("scheduler")


@contextmanager
def scheduled_by(scheduler: Scheduler) -> Iterator[None]:
    token = _running.set(scheduler)
    try:
        yield
    finally:
        _running.reset(token)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, -torch.inf)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **options: Any
) -> tuple[Tensor, None]:
    scale, cap = options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap")

    def kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        if cap is None:
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        scores: Tensor = torch.tanh(q @ k.mT * scale / cap) * cap + mask  # no fused kernel has a softcap
        return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    return _running.get()(module.layer_idx, query, key, value, kernel), None


AttentionInterface.register(NAME, _attention)
