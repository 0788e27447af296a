"""Plain PEFT LoRA folders: ours written in the portable form, anyone's read."""

import math
import re
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from editledger.adapters.factors import Adapter, Factors
from editledger.errors import BadInput, some
from editledger.models.architectures import HEAD, in_block, is_experts
from editledger.models.checkpoint import EMBEDDINGS, Checkpoint, read_json
from editledger.models.matrices import Experts
from editledger.models.stored import Array, narrowed, read_tensors, tensor_bytes, to_bfloat16
from editledger.record.files import Json, json_bytes, write_atomic

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.\w+)?\.weight")
_MERGE = 'Merge it into the base, save that model, and judge it with recipe = "checkpoint".'
_NOT_PLAIN = {
    "use_dora": "DoRA rescales the rows of the base",
    "modules_to_save": "it replaces whole modules",
    "lora_bias": "it adds biases",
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
        "fan_in_fan_out": checkpoint.architecture.transposed and not checkpoint.quantised,
        "inference_mode": True,
        "target_modules": sorted(path for path in adapter if not is_experts(path)),
    }
    if experts := sorted(filter(is_experts, adapter)):
        config["target_parameters"] = experts
    tensors: dict[str, Array] = {}
    for path, factors in adapter.items():
        a, b = factors.a, factors.b
        if is_experts(path):
            a, b = _by_expert(factors, _experts(checkpoint, path).count)
        module = path.removesuffix(".down_proj") if is_experts(path) else path
        tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
    return {
        CONFIG: json_bytes(config),
        WEIGHTS: tensor_bytes(dict(zip(tensors, narrowed(tensors.values()), strict=True))),
    }


def _experts(checkpoint: Checkpoint, path: str) -> Experts:
    return cast(Experts, checkpoint.matrix(path))


def _by_expert(factors: Factors, count: int) -> tuple[Array, Array]:
    """PEFT's layout: A's rows go by expert and then by rank, and B's columns by rank and then by expert."""
    a = factors.a.reshape(factors.rank, count, -1).swapaxes(0, 1).reshape(count * factors.rank, -1)
    return a, np.repeat(factors.b, count, axis=1)


def _side_by_side(a: Array, b: Array, count: int) -> tuple[Array, Array] | None:
    """The reverse, if all experts write along the same directions."""
    if len(a) % count or b.shape[1] != len(a) or not np.array_equal(b, np.repeat(b[:, ::count], count, axis=1)):
        return None
    rank = len(a) // count
    return a.reshape(count, rank, -1).swapaxes(0, 1).reshape(rank, -1), b[:, ::count]


def write_folder(folder: Path, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        write_atomic(folder / name, data)


def plain_config(folder: Path) -> Json:
    config = read_json(folder / CONFIG)
    if "peft_type" not in config:
        writer = "MLX's" if {"lora_parameters", "fine_tune_type"} & config.keys() else "some other program's"
        raise BadInput(
            f"The adapter {folder.name} is in {writer} format: its {CONFIG} has no `peft_type`. "
            "Convert it to a PEFT LoRA folder."
        )
    reasons = [f"{why} (`{key}`)" for key, why in _NOT_PLAIN.items() if config.get(key)]
    if not all(map(is_experts, config.get("target_parameters") or ())):
        reasons.append("it edits bare parameters other than experts' down projections (`target_parameters`)")
    if config.get("peft_type") != "LORA":
        reasons.append(f"its type is {config.get('peft_type')}")
    if config.get("bias", "none") != "none":
        reasons.append("it trains biases (`bias`)")
    start = str(config.get("init_lora_weights")).lower()
    if re.match("pissa|olora|corda|loftq|lora_ga", start):
        reasons.append(f"its initialiser, {start}, rewrote the base")
    if reasons:
        raise BadInput(f"The adapter {folder.name} is not a plain low-rank update: {reasons[0]}. {_MERGE}")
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
        elif not _is_the_bases_own(key, values, checkpoint):
            raise BadInput(
                f"The adapter {folder.name} holds {key}, which is neither a LoRA factor of a linear matrix nor an "
                f"unchanged copy of the base's head or embeddings. {_MERGE}"
            )

    adapter: Adapter = {}
    for written, pair in pairs.items():
        if len(pair) < 2:
            raise BadInput(f"The adapter {folder.name} has only lora_{next(iter(pair))} for {written}.")
        a, b = pair["A"], pair["B"]
        if written.endswith(".experts"):  # PEFT names the module that holds the parameter
            written += ".down_proj"
        path = HEAD if written.endswith(HEAD) else checkpoint.architecture.own_path(written)
        if path is None:
            if b.any():
                raise BadInput(
                    f"The adapter {folder.name} changes {written}, which lies outside the text decoder. {_MERGE}"
                )
            continue  # a tower that training on text left untouched
        rank = _patterned(config, "rank_pattern", "r", written)
        if path != "lm_head" and path not in checkpoint.block_weights:
            raise BadInput(f"The adapter {folder.name} is for another base: this one has no linear matrix {path}.")
        if is_experts(path):
            joined = _side_by_side(a, b, _experts(checkpoint, path).count)
            if joined is None:
                raise BadInput(
                    f"The adapter {folder.name} gives each expert of {path} its own lora_B, so it is not one "
                    f"low-rank update. {_MERGE}"
                )
            a, b = joined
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


def _is_the_bases_own(key: str, values: Array, checkpoint: Checkpoint) -> bool:
    """PEFT may save the head and the embeddings beside the factors, in the dtype that the base was loaded in."""
    module = key.removesuffix(".weight").removesuffix(".base_layer").rpartition(".")[2]
    if module == HEAD:
        own = checkpoint.matrix(HEAD).whole()
    elif module in EMBEDDINGS and checkpoint.embeddings:
        own = checkpoint.embeddings.whole()
    else:
        return False
    roundings = np.asarray, to_bfloat16, partial(np.asarray, dtype=np.float16)
    return any(np.array_equal(values, rounded(own)) for rounded in roundings)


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
    if isinstance(layers, int):
        layers = [layers]
    layers = layers or range(checkpoint.layers)
    sharing = checkpoint.text_config.get("num_kv_shared_layers") or 0
    return [
        path
        for path in checkpoint.block_weights
        if (place := in_block(path)) and place[0] in layers and not is_experts(path)
        if not (place[0] >= checkpoint.layers - sharing and path.endswith(("k_proj", "v_proj")))  # stored, never loaded
        if named(path, config.get("target_modules")) and not named(path, config.get("exclude_modules"))
    ]
