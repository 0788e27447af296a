"""Plain PEFT LoRA folders: ours written in the portable form, anyone's read."""

import math
import re
from pathlib import Path

import numpy as np

from editledger.adapters.factors import Adapter, Factors
from editledger.errors import BadInput, some
from editledger.models.architectures import in_block
from editledger.models.checkpoint import Checkpoint, read_json
from editledger.models.stored import Array, narrowed, read_tensors, tensor_bytes
from editledger.record.files import Json, json_bytes, write_atomic

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.\w+)?\.weight")
_NOT_PLAIN = {
    "use_dora": "DoRA rescales the rows of the base",
    "modules_to_save": "it replaces whole modules",
    "lora_bias": "it adds biases",
    "target_parameters": "it edits bare parameters",
    "trainable_token_indices": "it trains embeddings",
    "layer_replication": "it repeats layers",
    "alora_invocation_tokens": "it acts only after certain tokens",
    "use_qalora": "it pools its inputs",
    **dict.fromkeys(("use_bdlora", "arrow_config", "kasa_config"), "it is a variant with arithmetic of its own"),
}


def lora_files(adapter: Adapter, model: str, checkpoint: Checkpoint) -> dict[str, bytes]:
    """One rank, alpha equal to it and full paths: the form that every loader reads alike. Nothing is rounded."""
    rank = max(factors.rank for factors in adapter.values())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": checkpoint.architecture.transposed and not checkpoint.config.get("quantization_config"),
        "inference_mode": True,
        "target_modules": sorted(adapter),
    }
    tensors = {
        f"base_model.model.{path}.lora_{side}.weight": values
        for path, factors in adapter.items()
        for side, values in (("A", factors.a), ("B", factors.b))
    }
    return {
        CONFIG: json_bytes(config),
        WEIGHTS: tensor_bytes(dict(zip(tensors, narrowed(tensors.values()), strict=True))),
    }


def write_folder(folder: Path, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        write_atomic(folder / name, data)


def plain_config(folder: Path) -> Json:
    config = read_json(folder / CONFIG)
    reasons = [f"{why} (`{key}`)" for key, why in _NOT_PLAIN.items() if config.get(key)]
    if config.get("peft_type") != "LORA":
        reasons.append(f"its type is {config.get('peft_type')}")
    if config.get("bias", "none") != "none":
        reasons.append("it trains biases (`bias`)")
    if re.match("pissa|olora|corda|loftq|lora_ga", start := str(config.get("init_lora_weights")).lower()):
        reasons.append(f"its initialiser, {start}, rewrote the base")
    if reasons:
        raise BadInput(f"The adapter {folder.name} is not a plain low-rank update: {reasons[0]}.")
    return config


def read_lora(folder: Path, checkpoint: Checkpoint) -> Adapter:
    """The update that PEFT would apply, with its scaling folded into b and its paths as this base has them."""
    config = plain_config(folder)
    if not (folder / WEIGHTS).is_file():
        raise BadInput(f"The adapter {folder.name} has no {WEIGHTS}. Pickled weights are never loaded.")
    pairs: dict[str, dict[str, Array]] = {}
    for key, values in read_tensors(folder / WEIGHTS).items():
        if match := _KEY.fullmatch(key):
            pairs.setdefault(match[1], {})[match[2]] = values
        elif not _is_the_bases_head(key, values, checkpoint):
            raise BadInput(f"The adapter {folder.name} holds {key}, which is no LoRA factor of a linear matrix.")

    adapter: Adapter = {}
    for written, pair in pairs.items():
        if len(pair) < 2:
            raise BadInput(f"The adapter {folder.name} has only lora_{next(iter(pair))} for {written}.")
        a, b = pair["A"], pair["B"]
        if place := in_block(written):
            path = f"{checkpoint.architecture.blocks}.{place[0]}.{place[1]}"
        elif written.endswith("lm_head"):
            path = "lm_head"
        elif b.any():
            raise BadInput(f"The adapter {folder.name} changes {written}, which lies outside the text decoder.")
        else:
            continue  # a tower that training on text left untouched
        rank = _patterned(config, "rank_pattern", "r", written)
        if path != "lm_head" and path not in checkpoint.block_weights:
            raise BadInput(f"The adapter {folder.name} is for another base: this one has no linear matrix {path}.")
        out, width = checkpoint.matrix(path).shape
        if path in adapter or (a.shape, b.shape) != ((rank, width), (out, rank)):
            raise BadInput(
                f"The adapter {folder.name} has factors {b.shape} x {a.shape} for {path}, "
                f"but one pair of rank {rank} for a {out} x {width} matrix is needed."
            )
        alpha = _patterned(config, "alpha_pattern", "lora_alpha", written)
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        adapter[path] = Factors(a, b if scale == 1 else b.astype(np.float32) * np.float32(scale))
    if missing := [path for path in _targets(config, checkpoint) if path not in adapter]:
        raise BadInput(f"The adapter {folder.name} targets {some(missing, 3)}, but holds no factors there.")
    if not adapter:
        raise BadInput(f"The adapter {folder.name} changes no matrix of the text decoder.")
    return {path: adapter[path] for path in (*checkpoint.block_weights, "lm_head") if path in adapter}


def _is_the_bases_head(key: str, values: Array, checkpoint: Checkpoint) -> bool:
    """PEFT saves the head itself beside an update to it."""
    return key.endswith("lm_head.base_layer.weight") and np.array_equal(values, checkpoint.matrix("lm_head").whole())


def _patterned(config: Json, patterns: str, default: str, path: str) -> float:
    matches = (value for key, value in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", path))
    found: float = next(matches, config.get(default, 8))
    return found


def _targets(config: Json, checkpoint: Checkpoint) -> list[str]:
    """The block matrices that PEFT would wrap. It only warns when their factors are missing."""

    def named(path: str, names: str | list[str] | None) -> bool:
        if isinstance(names, str):
            return bool(re.fullmatch(names, path))
        return any(f".{path}".endswith(f".{name}") for name in names or ())

    layers = config.get("layers_to_transform")
    layers = range(checkpoint.layers) if layers in (None, []) else [layers] if isinstance(layers, int) else layers
    sharing = checkpoint.config.get("text_config", checkpoint.config).get("num_kv_shared_layers") or 0
    return [
        path
        for path in checkpoint.block_weights
        if (place := in_block(path)) and place[0] in layers
        if not (place[0] >= checkpoint.layers - sharing and path.endswith(("k_proj", "v_proj")))  # stored, never loaded
        if named(path, config.get("target_modules")) and not named(path, config.get("exclude_modules"))
    ]
