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
    spare = available() // 4
    for module in modules:
        if not (isinstance(module, nn.Linear | Conv1D) and module.weight.is_cpu):
            continue
        if type(module) in (nn.Linear, Conv1D):
            _pack(module, module.weight.T if isinstance(module, Conv1D) else module.weight)
            if release:
                module.weight.data = module.weight.new_empty(0)
        elif state := getattr(module.weight, "quant_state", None):
            # Both ways give the same bits, so free memory decides only the speed.
            spare -= math.prod(state.shape) * dtype.itemsize
            if spare >= 0:
                _pack(module, _dequantised(module, dtype))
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


def _pack(module: Any, weight: Tensor) -> None:
    module.forward = partial(_linear, _packed(weight), module.bias)


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if not x.requires_grad:
        return _product(weight, bias, x)
    y: Tensor = _FrozenLinear.apply(x, partial(_product, weight, bias), weight.to_dense)  # type: ignore[no-untyped-call]
    return y


class _FrozenLinear(torch.autograd.Function):
    """The gradient that oneDNN's product lacks. W is unpacked in the backward pass, and held for that moment only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, product: Product, weight: Callable[[], Tensor]) -> Tensor:
        ctx.weight = weight
        return product(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(ctx.weight().T, None, gradient), None, None


def _dequantised(module: Any, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    state = copy(module.weight.quant_state)
    state.dtype = dtype  # or else it rounds to the dtype that the base had before it was quantised
    return dequantize_4bit(module.weight.data.view(-1, 1), state)


def _four_bit(module: Any, x: Tensor) -> Tensor:
    weight = partial(_dequantised, module, x.dtype)
    y: Tensor = _FrozenLinear.apply(x, lambda x: _product(weight(), module.bias, x), weight)  # type: ignore[no-untyped-call]
    return y


def _gelu(x: Tensor) -> Tensor:
    if x.requires_grad or not (x.is_cpu and x.dtype == torch.float32):
        return nn.functional.gelu(x, approximate="tanh")
    # (1 + tanh z) / 2 is sigmoid 2z, which is more than twice as quick here.
    return torch.addcmul(x.new_tensor(_GELU), x, x, value=0.044715 * _GELU).mul_(x).sigmoid_().mul_(x)
