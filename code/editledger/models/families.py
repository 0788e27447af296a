"""The one table of what a family's tensors do not tell. A family that it does not name is read from them alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Family:
    """What is odd about one `model_type`, and what other programs call it."""

    blocks: str | None = None
    """The decoder's blocks in memory, where the stored names do not say."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Within a block: a stored module's name, and the one that transformers gives it on loading."""
    attn: str | None = None
    """Within a block: attention's output matrix, if its name is none of the usual ones."""
    mlp: str | None = None
    """The same for the MLP."""
    transposed: bool = False
    """Unquantised weights are stored [in, out]."""
    experts_transposed: bool = False
    """Experts are stored [experts, in, out]."""
    experts_editable: bool = True
    """The experts' outputs are weighted and summed, with nothing between."""
    overflows_float16: bool = False
    refusal: str | None = None
    """Why it cannot be run."""
    gguf: str | None = None
    """llama.cpp's name. Its converter rearranges some families' weights, so only known layouts have one."""
    vllm_lora: bool = True
    tool_parser: str | None = None
    """vLLM's, where the chat template does not tell."""
    reasoning_parser: str | None = None


_TEXT, _WRAPPED = "model.layers", "model.language_model.layers"
_GEMMA = Family(_TEXT, overflows_float16=True)
_GEMMA4 = replace(_GEMMA, gguf="gemma4", tool_parser="gemma4", reasoning_parser="gemma4")
_QWEN3 = Family(tool_parser="hermes", reasoning_parser="qwen3")
_QWEN3_5 = Family(tool_parser="qwen3_coder", reasoning_parser="qwen3")
_MIXTRAL = Family(renames={"block_sparse_moe": "mlp"})
_GRANITE_MOE = Family(
    renames={
        "block_sparse_moe.input_linear": "block_sparse_moe.experts.gate_up_proj",
        "block_sparse_moe.output_linear": "block_sparse_moe.experts.down_proj",
    }
)
_LLAMA4 = Family(experts_transposed=True, experts_editable=False)
_BAILING = Family(renames={"attention.dense": "self_attn.o_proj"})
_STREAMS = Family(refusal="its blocks keep several residual streams")

FAMILIES: dict[str, Family] = {
    "axk1": Family(renames={"post_mlp_layernorm": "mlp.post_mlp_layernorm"}),
    "deepseek_v4": _STREAMS,
    "dory": Family(refusal="it runs blocks more than once"),
    "exaone": Family(_TEXT, {"attn.attention.out_proj": "self_attn.o_proj", "mlp.c_proj": "mlp.down_proj"}),
    "gemma2": replace(_GEMMA, gguf="gemma2"),
    "gemma3": replace(_GEMMA, blocks=_WRAPPED, gguf="gemma3"),
    "gemma3_text": replace(_GEMMA, gguf="gemma3"),
    "gemma3n": _STREAMS,
    "gemma3n_text": _STREAMS,
    "gemma4": replace(_GEMMA4, blocks=_WRAPPED),
    "gemma4_text": _GEMMA4,
    "gemma4_unified": replace(_GEMMA4, blocks=_WRAPPED),
    "gemma4_unified_text": _GEMMA4,
    "gpt-sw3": Family(transposed=True, vllm_lora=False),
    "gpt2": Family(transposed=True, gguf="gpt2", vllm_lora=False),
    "gpt_neox": Family("gpt_neox.layers"),
    "gpt_oss": Family(experts_transposed=True, tool_parser="openai", reasoning_parser="openai_gptoss"),
    "granitemoe": _GRANITE_MOE,
    "granitemoehybrid": _GRANITE_MOE,
    "granitemoeshared": _GRANITE_MOE,
    "hy_v3": Family(renames={"mlp.shared_mlp": "mlp.shared_experts"}),
    "hy_v4": _STREAMS,
    "kimi_linear": _MIXTRAL,
    "kolibri1": Family(renames={"post_attn_norm": "post_self_attn_layernorm", "post_ffn_norm": "post_mlp_layernorm"}),
    "laguna": Family(refusal="stock PEFT renames its shared MLPs wrongly, and drops their adapters"),
    "llama": Family(gguf="llama"),
    "llama4": replace(_LLAMA4, blocks="language_model.model.layers"),
    "llama4_text": _LLAMA4,
    "minimax": _MIXTRAL,
    "minimax_m2": _MIXTRAL,
    "mistral": Family(gguf="llama"),
    "mixtral": _MIXTRAL,
    "mllama": Family(refusal="some of its blocks run only on images"),
    "nemotron_h": Family(_TEXT),
    "openai-gpt": Family(transposed=True, vllm_lora=False),
    "param2moe": _BAILING,
    "phimoe": _MIXTRAL,
    "prophetnet": _STREAMS,
    "qwen2": Family(gguf="qwen2", tool_parser="hermes"),
    "qwen3": replace(_QWEN3, gguf="qwen3"),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, blocks=_TEXT),
    "qwen3_5_text": replace(_QWEN3_5, blocks=_TEXT),
    "qwen3_moe": _QWEN3,
    "qwen3_next": _QWEN3,
    "sarvam_moe": _BAILING,
}
"""By config.json's `model_type`."""
