"""Faster kernels for the same arithmetic in the same precision."""

import math
import platform
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from editledger.models.memory import available

Product = Callable[[Tensor], Tensor]

_GELU = math.sqrt(8 / math.pi)
_TANH_GELUS = "gelu_new", "gelu_pytorch_tanh"


def tune_kernels(blocks: nn.Module, head: nn.Module, dtype: torch.dtype) -> None:
    gelus = {type(ACT2FN[name]) for name in _TANH_GELUS if name in ACT2FN}
    for module in blocks.modules():
        if type(module) in gelus:
            module.forward = _gelu
    tune_linears(blocks.modules(), dtype, release=True)
    tune_linears([head], dtype)  # it may be tied to the embeddings


def tune_linears(modules: Iterable[Any], dtype: torch.dtype, *, release: bool = False) -> None:
    """Send linear layers to oneDNN. NF4 ones are held unpacked in up to a quarter of free memory.

    torch's own choice for float32 is MKL, which packs W anew at every call and runs at half speed on AMD.
    With `release`, the stock weights are let go.
    """
    if not _onednn_serves(dtype):
        return
    spare = _Spare()
    for module in modules:
        if not (isinstance(module, nn.Linear | Conv1D) and module.weight.is_cpu):
            continue
        if type(module) in (nn.Linear, Conv1D):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            module.forward = _PackedLinear(weight, module.bias, spare)  # type: ignore[method-assign]
            if release:
                module.weight.data = module.weight.new_empty(0)
        elif state := getattr(module.weight, "quant_state", None):
            if spare.take(math.prod(state.shape) * dtype.itemsize):
                module.forward = _PackedLinear(_dequantised(module, dtype), module.bias, spare)  # type: ignore[method-assign]
            else:
                module.forward = partial(_four_bit, module)  # type: ignore[method-assign]


def product_with(weight: Tensor) -> Product:
    """x to x Wᵀ, by the quicker kernel."""
    if weight.is_cpu and weight.numel() and _onednn_serves(weight.dtype):
        return partial(_product, _packed(weight), None)
    return partial(nn.functional.linear, weight=weight)


def _onednn_serves(dtype: torch.dtype) -> bool:
    """torch keeps these operators private, so each is tried. Without them the stock layers stay."""
    if not (torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")):
        return False
    try:
        if dtype != torch.float32 and not (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
            return False
        weight = torch.arange(6, dtype=dtype, device="cpu").view(2, 3)
        packed = _packed(weight)
        return torch.equal(packed.to_dense(), weight) and torch.equal(_product(packed, None, weight), weight @ weight.T)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _packed(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight)
    return packed


def _product(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return y


class _Spare:
    """Memory that may go to copies of weights. They give the same bits, so it decides only the speed."""

    def __init__(self) -> None:
        self._bytes = available() // 4

    def take(self, size: int) -> bool:
        if size > self._bytes:
            return False
        self._bytes -= size
        return True


class _PackedLinear:
    """A linear layer's forward pass. Its first backward pass packs Wᵀ too, which is kept if memory allows."""

    def __init__(self, weight: Tensor, bias: Tensor | None, spare: _Spare) -> None:
        self._weight, self._bias, self._spare = _packed(weight), bias, spare
        self._size = weight.nbytes
        self._held: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return self._forward(x)
        y: Tensor = _FrozenLinear.apply(x, self._forward, self._transposed)  # type: ignore[no-untyped-call]
        return y

    def _forward(self, x: Tensor) -> Tensor:
        return _product(self._weight, self._bias, x)

    def _transposed(self) -> Tensor:
        if self._held is None and self._spare.take(self._size):
            self._held = _packed(self._weight.to_dense().T)
        return self._weight.to_dense().T if self._held is None else self._held


class _FrozenLinear(torch.autograd.Function):
    """The gradient that oneDNN's product lacks. Wᵀ is asked for only in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, product: Product, transposed: Callable[[], Tensor]) -> Tensor:
        ctx.transposed = transposed
        return product(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(ctx.transposed(), None, gradient), None, None


def _dequantised(module: Any, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    state = copy(module.weight.quant_state)
    state.dtype = dtype  # or else it rounds to the dtype that the base had before it was quantised
    return dequantize_4bit(module.weight.data.view(-1, 1), state)


def _four_bit(module: Any, x: Tensor) -> Tensor:
    weight = partial(_dequantised, module, x.dtype)
    y: Tensor = _FrozenLinear.apply(x, lambda x: _product(weight(), module.bias, x), lambda: weight().T)  # type: ignore[no-untyped-call]
    return y


def _gelu(x: Tensor) -> Tensor:
    if x.requires_grad or not (x.is_cpu and x.dtype == torch.float32):
        return nn.functional.gelu(x, approximate="tanh")
    # (1 + tanh z) / 2 is sigmoid 2z, which is more than twice as quick here.
    return torch.addcmul(x.new_tensor(_GELU), x, x, value=0.044715 * _GELU).mul_(x).sigmoid_().mul_(x)
