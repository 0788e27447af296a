"""An adapter as the GGUF file that llama.cpp loads."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from editledger.adapters.factors import Adapter
from editledger.errors import BadInput
from editledger.models.architectures import in_block, is_experts
from editledger.models.checkpoint import Checkpoint
from editledger.models.families import FAMILIES
from editledger.models.stored import Array


def gguf_architecture(checkpoint: Checkpoint) -> str:
    if not checkpoint.architecture.family.gguf:
        known = ", ".join(name for name, family in FAMILIES.items() if family.gguf)
        raise BadInput(
            f"GGUF adapters are written for {known}, and this base is {checkpoint.architecture.model_type}. "
            "Export it as PEFT, and use llama.cpp's convert_lora_to_gguf.py."
        )
    return checkpoint.architecture.family.gguf


def gguf_module() -> Any:
    try:
        import gguf
    except ImportError:
        raise BadInput("GGUF needs an extra: pip install 'editledger[gguf]'.") from None
    return gguf


def gguf_bytes(adapter: Adapter, checkpoint: Checkpoint) -> bytes:
    """In float32: with half-precision factors, llama.cpp would round the activations too."""
    gguf = gguf_module()
    architecture = gguf_architecture(checkpoint)
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(code, checkpoint.layers)
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)  # so that the update is b @ a at any rank
    for path, factors in adapter.items():
        name = names.get_name(path.replace("language_model.", ""))
        if not name or is_experts(path):
            raise BadInput(f"llama.cpp's {architecture} has no matrix for {path}. Export this adapter as PEFT.")
        if not in_block(path) and (architecture.startswith("gemma") or "lm_head.weight" not in checkpoint.tensors):
            raise BadInput("llama.cpp cannot adapt an lm_head that is tied to the embeddings. Export it as PEFT.")
        b = _paired_rows(factors.b, path, checkpoint) if architecture == "llama" else factors.b
        for side, values in ("a", factors.a), ("b", b):
            writer.add_tensor(f"{name}.weight.lora_{side}", np.ascontiguousarray(values, np.float32))
    return file_bytes(writer)


def file_bytes(writer: Any) -> bytes:
    with TemporaryDirectory() as folder:
        file = Path(folder) / "adapter.gguf"
        writer.write_header_to_file(file)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return file.read_bytes()


def _paired_rows(b: Array, path: str, checkpoint: Checkpoint) -> Array:
    """transformers rotates a head's first half against its second; llama.cpp's Llama rotates neighbouring rows."""
    heads = checkpoint.config["num_attention_heads"]
    if path.endswith("k_proj"):
        heads = checkpoint.config.get("num_key_value_heads") or heads
    elif not path.endswith("q_proj"):
        return b
    return b.reshape(heads, 2, -1, b.shape[1]).swapaxes(1, 2).reshape(b.shape)
