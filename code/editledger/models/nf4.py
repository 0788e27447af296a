"""NF4 on request: converted once, on the CPU and without nesting, since only that gives the same bytes everywhere."""

import shutil
from pathlib import Path

from filelock import FileLock

from editledger.models.checkpoint import INDEX, SETTINGS, Checkpoint
from editledger.record.files import Json, cache_folder, fill_once, json_bytes

_SHARD_BYTES = 1 << 28


def converted(source: Checkpoint) -> Checkpoint:
    folder = cache_folder() / "nf4" / source.digest[:32]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        fill_once(folder, lambda out: _convert(source, out))
    return Checkpoint(folder, source.revision, source.folder)


def quantization_config(skipped: list[str]) -> Json:
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "llm_int8_skip_modules": skipped,
    }


def _convert(source: Checkpoint, out: Path) -> None:
    from editledger.models.loading import import_bitsandbytes, model_config

    config = model_config(source)
    import_bitsandbytes()
    import torch
    from bitsandbytes.functional import quantize_4bit
    from safetensors import safe_open
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    linear = set(source.block_weights.values())
    shard: dict[str, torch.Tensor] = {}
    files: dict[str, str] = {}
    for number, (name, stored) in enumerate(source.tensors.items(), 1):
        with safe_open(stored.file, "pt") as file:
            shard[name] = file.get_tensor(name)
        if name in linear:
            weight = shard[name].T if source.architecture.transposed else shard[name]
            shard[name], state = quantize_4bit(weight.contiguous(), blocksize=64, quant_type="nf4")
            shard |= {f"{name}.{part}": value.clone() for part, value in state.as_dict(packed=True).items()}
        if number == len(source.tensors) or sum(t.nbytes for t in shard.values()) > _SHARD_BYTES:
            save_file(shard, path := out / f"model-{number:05d}.safetensors", {"format": "pt"})
            files |= dict.fromkeys(shard, path.name)
            shard = {}

    for name in SETTINGS:
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, out / name)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    skipped = sorted(
        path
        for path, module in skeleton.named_modules()
        if isinstance(module, torch.nn.Linear) and path not in source.block_weights
    )
    (out / INDEX).write_bytes(json_bytes({"metadata": {}, "weight_map": files}))
    (out / "config.json").write_bytes(json_bytes(source.config | {"quantization_config": quantization_config(skipped)}))
