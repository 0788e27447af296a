"""The attention that transformers' blocks call. It hands over to whichever scheduler is running."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

NAME = "editledger"


@dataclass(frozen=True)
class Kernel:
    """Computes one layer's attention, with its scale and its softcap. Masks are additive."""

    scale: float
    cap: float | None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        if self.cap is None:
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
        return self.weights(q @ k.mT, mask) @ v  # no fused kernel has a softcap

    def weights(self, products: Tensor, mask: Tensor) -> Tensor:
        scores = products * self.scale
        if self.cap is not None:
            scores = torch.tanh(scores / self.cap) * self.cap
        return scores.add_(mask).softmax(-1, dtype=torch.float32).to(products.dtype)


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


def chosen_kernels() -> AbstractContextManager[None]:
    """All but cuDNN's attention, which plans anew for each shape, where a tree has a new shape at nearly every call."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, -torch.inf)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    kernel = Kernel(options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap"))
    return _running.get()(module.layer_idx, query, key, value, kernel), None


AttentionInterface.register(NAME, _attention)
