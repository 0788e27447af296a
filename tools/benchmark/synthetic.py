"""Gemma 4 31B's text decoder with random NF4 weights, written a layer at a time. There is no vision tower."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmark.child import Json
from editledger.models.checkpoint import INDEX, Checkpoint
from editledger.models.matrices import NF4_STATE
from editledger.models.nf4 import quantization_config
from editledger.record.files import fill_once, json_bytes, sha256_json

_WIDTHS = {
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "head_dim": 256,
    "global_head_dim": 512,
    "vocab_size": 262144,
}
_TINY = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 16, "global_head_dim": 32, "vocab_size": 512}
_BLOCK = 64


def gemma_config(layers: int, tiny: bool) -> Json:
    every_sixth = [(i + 1) % 6 == 0 or i + 1 == layers for i in range(layers)]
    return (_TINY if tiny else _WIDTHS) | {
        "model_type": "gemma4_text",
        "architectures": ["Gemma4ForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "layer_types": ["full_attention" if full else "sliding_attention" for full in every_sixth],
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "sliding_window": 1024,
        "max_position_embeddings": 262144,
        "final_logit_softcapping": 30.0,
        "eos_token_id": None,  # every row takes every step
        "quantization_config": quantization_config(["lm_head"]),
    }


def gemma(cache: Path, layers: int, tiny: bool) -> Checkpoint:
    config = gemma_config(layers, tiny)
    folder = cache.resolve() / f"gemma-{layers}-{sha256_json(config)[:8]}"
    fill_once(folder, lambda out: _write(config, out))
    return Checkpoint(folder)


def _write(config: Json, folder: Path) -> None:
    (folder / "config.json").write_bytes(json_bytes(config))
    with torch.device("meta"):
        decoder = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).model
    parts = {"embed_tokens": decoder.embed_tokens, "norm": decoder.norm}
    parts |= {f"layers.{i}": layer for i, layer in enumerate(decoder.layers)}
    chance = np.random.default_rng(0)
    files: dict[str, str] = {}
    for number, (path, part) in enumerate(parts.items(), 1):
        shard = {f"model.{path}.{name}": values for name, values in _tensors(part, chance)}
        save_file(shard, file := folder / f"model-{number:05d}-of-{len(parts):05d}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(shard, file.name)
    (folder / INDEX).write_bytes(json_bytes({"metadata": {}, "weight_map": files}))

    letters = {letter: i for i, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(letters, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


def _tensors(part: nn.Module, chance: np.random.Generator) -> Iterator[tuple[str, Tensor]]:
    """Scaled so that the next token depends on the context: on constant replies any two sides would agree."""
    from bitsandbytes.functional import get_4bit_type  # slow to import, and needed once

    for name, blank in part.state_dict().items():
        size = blank.numel()
        if isinstance(part, nn.Embedding):
            bits = chance.bit_generator.random_raw(size // 4).view(np.uint16)
            bits &= 0x807F  # a random sign and mantissa, near 0.003
            bits |= 118 << 7
            yield name, torch.from_numpy(bits).view(torch.bfloat16).view(blank.shape)
        elif blank.ndim == 2:
            state = {"quant_type": "nf4", "blocksize": _BLOCK, "dtype": "bfloat16", "shape": list(blank.shape)}
            yield name, torch.from_numpy(chance.bit_generator.random_raw(size // 16).view(np.uint8))[:, None]
            yield f"{name}.absmax", torch.from_numpy(0.02 + 0.04 * chance.random(size // _BLOCK, np.float32))
            yield f"{name}.quant_map", get_4bit_type("nf4", device="cpu")
            yield f"{name}.{NF4_STATE}", torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
        else:
            # Uniform codes have a mean, which gains of one sign would amplify. Gemma 4 does not scale its attention.
            gain = 1 / math.sqrt(size) if "q_norm" in name else 1.0
            yield name, torch.from_numpy(gain * chance.choice([-1, 1], size)).bfloat16()
