"""Load with transformers, dequantise a matrix at a time, and save with PEFT. The whole process is timed."""

import math
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from benchmark.child import Clock, Json
from benchmark.peers.common import load_stock


def load_and_save(job: Json, clock: Clock) -> Json:
    model, given = load_stock(job), load_file(job["bases"])
    norms, keys = {}, {}
    for path, module in model.named_modules():
        if hasattr(module, "quant_state"):
            weight = dequantize_4bit(module.weight.data, module.weight.quant_state)
            norms[path] = float(weight.norm(dim=1).double().norm())  # by row, since one long sum drifts
            if path in job["writers"]:
                bases = given[f"{path}:bases"]  # [arms, rank, out]
                keys[path] = (bases.flatten(0, 1) @ weight.float()).unflatten(0, bases.shape[:2])
    # Every writer has the same share, and so changes by the same fraction of its norm.
    fraction = job["size"] * math.hypot(*norms.values()) / math.hypot(*(norms[path] for path in keys))

    arms, rank = [arm for arm, folder in job["arms"].items() if folder], bases.shape[1]
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=job["writers"], task_type="CAUSAL_LM")
    wrapped = get_peft_model(model, config, arms[0], autocast_adapter_dtype=False, low_cpu_mem_usage=True)
    for arm in arms[1:]:
        wrapped.add_adapter(arm, config, low_cpu_mem_usage=True)
    for path, by_arm in keys.items():
        layer, weights = model.get_submodule(path), given[f"{path}:weights"]
        for arm, a, basis in zip(arms, by_arm, given[f"{path}:bases"], strict=True):
            b = basis.T * weights * (fraction * norms[path] / (weights[:, None] * a).norm())
            layer.lora_A[arm].weight = torch.nn.Parameter(a.bfloat16())
            layer.lora_B[arm].weight = torch.nn.Parameter(b.bfloat16().contiguous())
    wrapped.save_pretrained(job["folder"], save_embedding_layers=False)
    return {arm: str(Path(job["folder"], arm)) for arm in arms}
