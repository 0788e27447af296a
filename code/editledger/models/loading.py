"""A checkpoint as a transformers model, ready for inference."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils.logging import set_tqdm_hook

from editledger.errors import BadInput, some
from editledger.models.checkpoint import Checkpoint


def choose_device(wanted: str | None) -> torch.device:
    try:
        device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError):
        raise BadInput(
            f"There is no device {wanted!r} here. This machine has cpu{' and cuda' * torch.cuda.is_available()}."
        ) from None


def import_bitsandbytes() -> None:
    """On import it asks the hub for the code of a CPU kernel, which we neither use nor want fetched."""
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    level = logger.level
    logger.setLevel(logging.ERROR)
    hidden = sys.modules.setdefault("kernels", None) is None  # type: ignore[arg-type]
    try:
        import bitsandbytes  # noqa: F401
    finally:
        logger.setLevel(level)
        if hidden:
            del sys.modules["kernels"]


def model_config(checkpoint: Checkpoint) -> Any:
    if (kind := checkpoint.config.get("model_type")) not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise BadInput(f"transformers has no language model of type {kind!r}, and its own code is never run.")
    return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    before = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)


@_without_progress_bars()
def load_model(checkpoint: Checkpoint, dtype: str, device: torch.device) -> Any:
    """With eager attention, the one that every architecture defines itself by."""
    config = model_config(checkpoint)
    if quantised := getattr(config, "quantization_config", None):
        quantised["bnb_4bit_compute_dtype"] = dtype
        import_bitsandbytes()
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint.folder,
        config=config,
        dtype=getattr(torch, dtype),
        device_map={"": device},
        attn_implementation="eager",
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    model, report = loaded
    if missing := sorted(key for key in report["missing_keys"] if "vision" not in key and "audio" not in key):
        raise BadInput(f"The checkpoint lacks {some(missing, 3)}, which would be left random.")
    # From a quantised checkpoint, transformers leaves every other weight in its stored dtype, whatever was asked.
    for parameter in model.parameters() if quantised else ():
        if parameter.is_floating_point() and not hasattr(parameter, "quant_state"):
            parameter.data = parameter.data.to(getattr(torch, dtype))
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # that kernel rounds NF4's scales to bfloat16
            module.support_avx512bf16_for_cpu = False
    return model.eval().requires_grad_(False)
