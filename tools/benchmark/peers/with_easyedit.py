"""EasyEdit's MEMIT with its own settings for GPT-2, but for the layers, the moments and their weight."""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode
from transformers import AutoTokenizer

from benchmark.child import Clock, Json
from benchmark.peers.common import load, with_our_kernels


def _memit_alone(checkout: Path) -> Any:
    """Its packages import every method, with dependencies that MEMIT does not need."""
    for name in ("easyeditor", "easyeditor.models", "easyeditor.models.memit", "easyeditor.models.rome"):
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(checkout.joinpath(*name.split(".")))]
    return import_module("easyeditor.models.memit.memit_main")


class _ThroughTheHead(TorchFunctionMode):
    """It multiplies by the head's bare weight, which would miss the kernel that the module has."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self._head, self._address = head, head.weight.data_ptr()

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Sequence[Any] = (), kwargs: Json | None = None
    ) -> Any:
        if function is torch.Tensor.matmul and args[1].data_ptr() == self._address:
            return self._head(args[0])
        return function(*args, **kwargs or {})


def memit(job: Json, clock: Clock) -> Json:
    """By matrix, its change as [out, in]."""
    program, model = _memit_alone(Path(job["checkout"])), load(job)
    tokenizer = AutoTokenizer.from_pretrained(job["model"], add_bos_token=True)  # as the moments were taken
    tokenizer.pad_token = tokenizer.eos_token
    moments = load_file(job["moments"])
    settings = program.MEMITHyperParams.from_hparams(f"{job['checkout']}/hparams/MEMIT/gpt2-xl.yaml")
    settings.layers, settings.v_loss_layer, settings.device = job["layers"], model.config.n_layer - 1, job["device"]
    settings.mom2_update_weight = len(next(iter(moments.values())))
    edited, write = torch.nn.ModuleList(map(model.get_submodule, moments)), program.copy_to_param

    def write_and_pack(*args: Any) -> None:
        write(*args)
        with_our_kernels(edited, job)

    program.copy_to_param, program.get_cov = write_and_pack, lambda _model, _tokenizer, path, *_, **__: moments[path]
    torch.manual_seed(0)
    program.get_context_templates(model, tokenizer)
    clock.loaded()
    with clock.timing(), nullcontext() if job["stock"] else _ThroughTheHead(model.lm_head):
        factors = program.execute_memit(model, tokenizer, job["facts"], settings)
    return {name.removesuffix(".weight"): (values @ keys.T).float().numpy() for name, (keys, values) in factors.items()}
