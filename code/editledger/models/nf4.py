"""NF4 on request: converted once, on the CPU and without nesting, since only that gives the same bytes everywhere."""

import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from editledger.errors import BadInput
from editledger.models import facts
from editledger.models.architectures import is_experts
from editledger.models.checkpoint import INDEX, SETTINGS, Checkpoint
from editledger.record.files import Json, cache_folder, fill_once, json_bytes, sha256_file

_SHARD_BYTES = 1 << 28
_CHECKSUMS = "checksums.json"


def converted(source: Checkpoint) -> Checkpoint:
    """The cached copy, which is made again if any byte of it has changed."""
    folder = cache_folder() / "nf4" / source.digest[:32]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        with suppress(BadInput):
            copy = Checkpoint(folder, source.revision, source.folder)
            if facts.recall(folder / _CHECKSUMS) == _checksums(copy):
                return copy
        shutil.rmtree(folder, ignore_errors=True)
        fill_once(folder, lambda out: _convert(source, out))
        copy = Checkpoint(folder, source.revision, source.folder)
        facts.remember(folder / _CHECKSUMS, _checksums(copy))
    return copy


def _checksums(copy: Checkpoint) -> Json:
    own_settings = [name for name in (*SETTINGS, INDEX) if (copy.folder / name).is_file()]
    return {"digest": copy.digest} | {name: sha256_file(copy.folder / name) for name in own_settings}


def quantization_config(skipped: list[str]) -> Json:
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "llm_int8_skip_modules": skipped,
    }


def _convert(source: Checkpoint, out: Path) -> None:
    from editledger.models.loading import import_bitsandbytes
    from editledger.models.skeleton import linear_paths, skeleton

    paths = linear_paths(skeleton(source))
    import_bitsandbytes()
    import torch
    from bitsandbytes.functional import quantize_4bit
    from safetensors import safe_open
    from safetensors.torch import save_file

    linear = {name for path, name in source.block_weights.items() if not is_experts(path)}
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
            path = out / f"model-{number:05d}.safetensors"
            save_file(shard, path, {"format": "pt"})
            files |= dict.fromkeys(shard, path.name)
            shard = {}

    for name in SETTINGS:
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, out / name)
    skipped = sorted(path for path in paths if path not in source.block_weights)
    (out / INDEX).write_bytes(json_bytes({"metadata": {}, "weight_map": files}))
    (out / "config.json").write_bytes(json_bytes(source.config | {"quantization_config": quantization_config(skipped)}))
