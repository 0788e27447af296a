"""A tiny random model of any causal language model class, shrunk from its default configuration."""

import inspect

import torch
import transformers

import tiny

LAYERS = 4
_SIZES = {
    64: "hidden_size n_embd d_model embed_dim dim emb_dim word_embed_proj_dim embedding_size lru_width "
    "attention_hidden_size hidden_size_per_layer_input conv_dim block_dim embedding_dim input_embedding_size "
    "output_embedding_size",
    128: "intermediate_size ffn_dim n_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_ff block_ff_dim "
    "intermediate_size_mlp dense_intermediate_size mamba_d_ssm dim_ff prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank global_head_dim share_expert_dim",
    16: "head_dim kv_channels v_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim "
    "dim_head attention_head_dim index_head_dim qk_head_dim linear_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size "
    "state_size mamba_chunk_size chunk_size laurel_rank",
    6: "sliding_window window_size attention_chunk_size attention_window_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_value_heads attention_heads linear_num_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers index_n_heads zero_expert_num",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers pad_token_id num_nextn_predict_layers",
    tiny.VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
_SIZE = {name: size for size, names in _SIZES.items() for name in names.split()}
_ALTERNATING = ["linear_attention", "full_attention"] * 2
_ODD = {
    "qwen3_next": {"layer_types": _ALTERNATING},
    "qwen3_5_text": {"layer_types": _ALTERNATING},
    "qwen3_5_moe_text": {"layer_types": _ALTERNATING},
    "kimi_linear": {"layer_types": _ALTERNATING},
    "bailing_hybrid": {"layer_types": _ALTERNATING},
    "deepseek_v3": {"v_head_dim": 8},
    "dots1": {"n_shared_experts": 1},
    "zaya": {"num_experts_per_tok": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "gemma3n_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
}
"""What shrinking alone leaves inconsistent, or without the layers that make the family what it is."""


def _shrunk(default):
    """The arguments that make this configuration small."""
    accepted = inspect.signature(type(default)).parameters
    values = vars(default)
    changes = {"eos_token_id": 1, "bos_token_id": 2, "pad_token_id": 0}
    for name in accepted:
        value = values.get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = _shrunk(value) | {"model_type": value.model_type}
        elif name in _SIZE and (value or "head" in name or "expert" in name):
            changes[name] = _SIZE[name]
    if "kv_lora_rank" in changes:  # latent attention has a key head for each query head
        changes |= {"num_key_value_heads": 4, "head_dim": 8}
    if "is_decoder" in accepted:
        changes["is_decoder"] = True
    if "depth" in accepted:  # a tower's layers
        changes["depth"] = 1
    return changes | _ODD.get(default.model_type, {})


def config(family, **changes):
    kind = transformers.CONFIG_MAPPING[family]
    return kind(**_shrunk(kind()) | changes)


def save(folder, family, **changes):
    settings = config(family, **changes)
    with torch.device("meta"):
        size = tiny.auto_class(settings).from_config(settings).num_parameters()
    if size > 60_000_000:
        raise ValueError(f"{size:,} parameters are left after shrinking")
    return tiny.save_random(folder, settings)
