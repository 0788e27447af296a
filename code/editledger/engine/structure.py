"""What a short comparison cannot show: windows and rotary tables, read from the model over its whole context."""

from bisect import bisect_left
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from editledger.engine.core import Engine
from editledger.models.devices import ran_out

_NAME = "editledger-survey"


@dataclass(frozen=True)
class _Call:
    """What one layer asked of attention."""

    layer: int
    visible: Callable[..., Tensor]
    """The model's own rule, from a batch, a head, a query's position and a key's."""
    keys: torch.Size
    values: torch.Size
    extras: list[str]
    """Tensors that our attention would ignore, such as sinks."""


_calls: ContextVar[list[_Call]] = ContextVar("calls")


def obstacle(engine: Engine) -> str | None:
    """Why the base cannot run as a tree. If it can, the engine has learnt its windows and the widths of its cache."""
    if odd := set(engine.layer_types) - {"full_attention", "sliding_attention"}:
        return f"it has {min(odd)} layers"
    if any(isinstance(module, torch.nn.Conv1d) for block in engine.blocks for module in block.modules()):
        return "it has convolutions"
    if engine.rotary_switch or "'dynamic'" in str(getattr(engine.config, "rope_parameters", "")):
        return "its rotary positions depend on the length of the batch"
    try:
        return _read_attention(engine)
    except Exception as error:  # a model that does more with its mask than pass it on can fail in any way
        if ran_out(error):
            raise
        return f"its attention cannot be replaced ({type(error).__name__})"
    finally:
        engine.use_attention("eager")


def rotary_switch(engine: Engine) -> int | None:
    """The most tokens that a sequence can have before its first positions are rotated differently."""
    if not getattr(engine.config, "rope_parameters", None):
        return None

    def tables(length: int) -> list[Tensor]:
        _, calls = engine.block_calls(engine.tensor([0, 0]), engine.tensor([1, length - 1]))
        given = [value for args, kwargs in calls for value in (*args, *kwargs.values())]
        tensors = [own for value in given for own in (value if isinstance(value, tuple) else [value])]
        return [own[0, 0] for own in tensors if isinstance(own, Tensor) and own.ndim == 3 and own.shape[1] == 2]

    short = tables(3)

    def differs(length: int) -> bool:
        return not all(map(torch.equal, short, tables(length)))

    context = engine.context
    return bisect_left(range(context), True, lo=3, key=differs) - 1 if differs(context) else None


def _read_attention(engine: Engine) -> str | None:
    calls: list[_Call] = []
    # A multimodal wrapper adds a rule for images to the masks, which cannot be asked about other lengths.
    decoder = engine.modules[engine.architecture.blocks.rpartition(".")[0]]
    engine.use_attention(_NAME)
    token = _calls.set(calls)
    try:
        decoder(input_ids=engine.tensor([[0]]), attention_mask=engine.tensor([[1]]), use_cache=False)
    finally:
        _calls.reset(token)
    if [call.layer for call in calls] != list(range(len(engine.blocks))):
        return "its blocks do not each call transformers' attention once"
    if extras := [name for call in calls for name in call.extras]:
        return f"its attention takes {extras[0]}"
    if any(call.keys != call.values for call in calls):
        return "its keys and values differ in width"
    windows = {visible: _window(visible, engine.context) for visible in {call.visible for call in calls}}
    if 0 in windows.values():
        return "its mask is neither causal nor a sliding window"
    engine.windows = [windows[call.visible] for call in calls]
    engine.kv_widths = {call.layer: 2 * call.keys.numel() for call in calls if engine.owns_cache(call.layer)}
    return None


def _window(visible: Callable[..., Tensor], context: int) -> int | None:
    """How many positions the last one sees: None if all, and 0 if no window describes the rule."""
    keys = torch.arange(context, device="cpu")
    queries = keys[[-1, -2, context // 2, context // 3], None]
    seen = visible(keys[0], keys[0], queries, keys)
    window = int(seen[0].sum())
    if not torch.equal(seen, (keys <= queries) & (queries - keys < window)):
        return 0
    return window if window < context else None


def _note(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    extras = [name for name, own in options.items() if isinstance(own, Tensor) and own.is_floating_point()]
    _calls.get().append(_Call(module.layer_idx, attention_mask, key.shape, value.shape, extras))
    return query.new_zeros(1, 1, query.shape[1], value.shape[3]), None


def _rule_as_mask(*_: Any, mask_function: Callable[..., Tensor], **__: Any) -> Callable[..., Tensor]:
    return mask_function


AttentionInterface.register(_NAME, _note)
AttentionMaskInterface.register(_NAME, _rule_as_mask)
