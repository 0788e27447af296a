"""The one table of what differs between architectures."""

import re
from dataclasses import dataclass

from editledger.errors import BadInput


@dataclass(frozen=True)
class Architecture:
    blocks: str = "model.layers"
    """The decoder's blocks, as named in memory and in adapters."""
    attn: str = "self_attn.o_proj"
    mlp: str = "mlp.down_proj"
    attn_write: str = "self_attn.o_proj"
    """The module whose output joins the residual stream: the writer, or the norm that follows it."""
    mlp_write: str = "mlp.down_proj"
    transposed: bool = False
    """Unquantised weights are stored [in, out]."""
    overflows_float16: bool = False

    def writer(self, layer: int, kind: str) -> str:
        return f"{self.blocks}.{layer}.{self.attn if kind == 'attn' else self.mlp}"

    def site(self, layer: int, site: str) -> str:
        part = {"block": "", "attn": f".{self.attn_write}", "mlp": f".{self.mlp_write}"}[site]
        return f"{self.blocks}.{layer}{part}"


def _gemma(blocks: str) -> Architecture:
    return Architecture(
        blocks,
        attn_write="post_attention_layernorm",
        mlp_write="post_feedforward_layernorm",
        overflows_float16=True,
    )


_TABLE = {
    "gpt2": Architecture("transformer.h", *("attn.c_proj", "mlp.c_proj") * 2, transposed=True),
    **dict.fromkeys(("gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text"), _gemma("model.layers")),
    **dict.fromkeys(("gemma3", "gemma4", "gemma4_unified"), _gemma("model.language_model.layers")),
}


def architecture(model_type: str, dtype: str = "float32") -> Architecture:
    """Llama's layout serves every family that the table does not name; `Checkpoint` checks that it fits."""
    found = _TABLE.get(model_type, Architecture())
    if found.overflows_float16 and dtype == "float16":
        raise BadInput('Gemma overflows in float16. Set dtype = "bfloat16" or "float32".')
    return found


# Checkpoints and adapters spell the way to the text blocks in several styles. No tower's path is among them.
_BLOCK = re.compile(r"(?:(?:base_model|model|language_model|transformer)\.)*(?:layers|h)\.(\d+)\.(.+)")


def layer_of(path: str) -> int | None:
    """The layer of a text block, or of a module inside one."""
    place = in_block(f"{path}.itself")
    return place[0] if place else None


def in_block(path: str) -> tuple[int, str] | None:
    """The layer and the rest of a path that lies in a text block."""
    match = _BLOCK.fullmatch(path)
    return (int(match[1]), match[2]) if match else None
