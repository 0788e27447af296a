"""A checkpoint as a transformers model, ready for inference."""

import gc
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from safetensors.torch import load_file
from transformers.utils.logging import set_tqdm_hook

from editledger.errors import BadInput, Unfinished, some
from editledger.models.architectures import in_tower
from editledger.models.checkpoint import Checkpoint
from editledger.models.devices import choose_devices, free_bytes, ran_out, room_for_weights
from editledger.models.footprint import gigabytes, nf4_bytes, weight_bytes
from editledger.models.matrices import NF4_STATE
from editledger.models.skeleton import (
    gist,
    linear_paths,
    misfit,
    model_class,
    model_config,
    refuse_family,
    require_fitting,
    skeleton,
    unsupported,
)
from editledger.models.stored import Array, in_parallel

Rewritten = Mapping[str, Callable[[], Array]]
"""By their stored names, weights that take the place of a checkpoint's own."""


def choose_device(wanted: str | None) -> torch.device:
    """The first device that a base would be loaded on. A name that this machine lacks is refused."""
    return choose_devices(wanted)[0]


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


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    before = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)


def load_model(
    checkpoint: Checkpoint, dtype: str, device: str | torch.device | None = None, rewritten: Rewritten | None = None
) -> Any:
    """Stock transformers with eager attention, the one that every architecture defines itself by."""
    refuse_family(checkpoint)
    weights = weight_bytes(checkpoint, dtype)
    devices = choose_devices(str(device) if device else None, weights)
    if weights > sum(map(free_bytes, devices)):
        gc.collect()  # a base that was loaded before may still be waiting for it
    free = sum(map(free_bytes, devices))
    if weights > free:  # past the main memory, the process would be killed with no error to catch
        raise _no_room(checkpoint, dtype, devices, free)
    try:
        model, report = _from_pretrained(checkpoint, dtype, devices, rewritten)
    except BadInput:
        raise
    except Exception as error:  # transformers reports a checkpoint that it cannot read in many ways
        if ran_out(error) or "on the CPU or the disk" in str(error):
            raise _no_room(checkpoint, dtype, devices, free) from None
        require_fitting(skeleton(checkpoint), checkpoint)
        raise unsupported(checkpoint, f"transformers cannot load this one ({gist(error)})") from error
    if len(devices) > 1 and {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
        raise _no_room(checkpoint, dtype, devices, free)
    require_fitting(model, checkpoint)
    if report["mismatched_keys"]:
        raise misfit(checkpoint, [f"another shape to {name}" for name, *_ in sorted(report["mismatched_keys"])])
    if missing := sorted(name for name in report["missing_keys"] if not in_tower(name)):
        raise BadInput(f"The checkpoint lacks {some(missing, 3)}, which would be left random.")
    if checkpoint.quantised:
        _keep_precision(model, getattr(torch, dtype))
    return model.eval().requires_grad_(False)


@_without_progress_bars()
def _from_pretrained(
    checkpoint: Checkpoint, dtype: str, devices: list[torch.device], rewritten: Rewritten | None
) -> Any:
    config = model_config(checkpoint)
    if checkpoint.quantised:
        import_bitsandbytes()
        config.quantization_config["bnb_4bit_compute_dtype"] = dtype
        if checkpoint.original == checkpoint.folder:  # our own copies list them rightly
            config.quantization_config["llm_int8_skip_modules"] = _unquantised(checkpoint)
    placement: dict[str, Any] = {"device_map": {"": devices[0]}}
    if len(devices) > 1:
        placement = {"device_map": "balanced", "max_memory": {card.index: room_for_weights(card) for card in devices}}
    loader, folder = model_class(checkpoint), checkpoint.folder
    if rewritten:
        built = skeleton(checkpoint)  # only a model's own class loads from tensors
        loader, config = type(built), built.config
        placement["state_dict"] = _state(checkpoint, rewritten, getattr(torch, dtype))
    return loader.from_pretrained(
        None if rewritten else folder,
        config=config,
        dtype=getattr(torch, dtype),
        attn_implementation="eager",
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # they are refused by name afterwards
        **placement,
    )


def _state(checkpoint: Checkpoint, rewritten: Rewritten, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    stored = {name: values for file in checkpoint.files for name, values in load_file(file).items()}
    computed = in_parallel(lambda weight: torch.from_numpy(weight()).to(dtype), rewritten.values())
    return stored | dict(zip(rewritten, computed, strict=True))


def _unquantised(checkpoint: Checkpoint) -> list[str]:
    """The linear layers that are stored as floats. A checkpoint's own list may name them as older releases did."""

    def without_wrappers(path: str) -> str:
        path = checkpoint.architecture.own_path(path) or path
        return ".".join(part for part in path.split(".") if not part.endswith("model"))

    state = f".weight.{NF4_STATE}"
    packed = {without_wrappers(name.removesuffix(state)) for name in checkpoint.tensors if name.endswith(state)}
    return [path for path in linear_paths(skeleton(checkpoint)) if without_wrappers(path) not in packed]


def _keep_precision(model: Any, dtype: torch.dtype) -> None:
    # From a quantised checkpoint, transformers leaves every other weight in its stored dtype, whatever was asked.
    for parameter in model.parameters():
        if parameter.is_floating_point() and not hasattr(parameter, "quant_state"):
            parameter.data = parameter.data.to(dtype)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # that kernel rounds NF4's scales to bfloat16
            module.support_avx512bf16_for_cpu = False


def _no_room(checkpoint: Checkpoint, dtype: str, devices: list[torch.device], free: int) -> Unfinished:
    smaller = {}
    if dtype == "float32":
        smaller['dtype = "bfloat16"'] = weight_bytes(checkpoint, "bfloat16")
    if not checkpoint.quantised:
        smaller['quantize = "nf4" in bfloat16'] = nf4_bytes(checkpoint, "bfloat16")
    fitting = [f"{setting} ({gigabytes(size)})" for setting, size in smaller.items() if size < free]
    return Unfinished(
        f"Memory ran out while loading the base. Its weights take {gigabytes(weight_bytes(checkpoint, dtype))} in "
        f"{dtype}, and {gigabytes(free)} are free on {', '.join(map(str, devices))}. "
        "Free some, or name more cards with --device cuda:0,cuda:1, and repeat the command."
        + (f" An entry with {' or '.join(fitting)} would fit." if fitting else "")
    )
