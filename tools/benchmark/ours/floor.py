"""The least that a row could take here: its linear layers' arithmetic, at the best rate that this machine reaches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from timeit import repeat

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from benchmark.child import Clock, Json
from editledger.models.kernels import tune_linears
from editledger.models.memory import reusing_buffers


class _Counter(Clock):
    operations = 0

    @contextmanager
    def timing(self) -> Iterator[None]:
        with nn.modules.module.register_module_forward_hook(self._count):
            yield

    def _count(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Linear | Conv1D):
            self.operations += 2 * args[0].numel() * output.shape[-1]


@torch.inference_mode()
def _best_rate(dtype: torch.dtype) -> float:
    """Operations a second in one large product, through torch's own kernel or ours."""
    stock, tuned = (nn.Linear(2048, 2048, bias=False, dtype=dtype) for _ in range(2))
    tune_linears([tuned], dtype)
    x = torch.randn(1024, 2048, dtype=dtype)
    with reusing_buffers():
        seconds = min(min(repeat(partial(layer, x), number=1, repeat=30)) for layer in (stock, tuned))
    return 2 * x.numel() * 2048 / seconds


def products(job: Json, clock: Clock) -> None:
    module, function = job["counted"].split(":")
    getattr(import_module(f"benchmark.{module}"), function)(job, counter := _Counter())
    clock.seconds = counter.operations / _best_rate(getattr(torch, job["dtype"]))
