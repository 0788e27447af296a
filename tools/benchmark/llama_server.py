"""A transformers model as a base GGUF, and a real llama-server on it. The tests use these too."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import gguf
import httpx
import numpy as np

_IN_FLOAT32 = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
"""Without these, the server rounds its keys and values to 16 bits."""


def write_base(model, tokenizer, path):
    """In float32. Llama, Qwen 3, Gemma and GPT-2, with a byte-level tokenizer."""
    config = model.config.get_text_config()
    family, layers = config.model_type.removesuffix("_text").replace("mistral", "llama"), config.num_hidden_layers
    writer = gguf.GGUFWriter(path, family)
    _settings(writer, family, config)
    _vocabulary(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], layers)
    for key, values in model.state_dict().items():
        key, values = key.replace("language_model.", "").replace("layer_scalar", "layer_scalar.weight"), values.numpy()
        if "vision" in key or "multi_modal" in key or (key == "lm_head.weight" and config.tie_word_embeddings):
            continue
        if family == "gpt2" and ".c_" in key:
            values = values.T
        if family in ("gemma2", "gemma3") and "norm" in key:
            values = values + 1
        if family == "llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
            size = config.head_dim
            values = values[[row - row % size + row % size // 2 + row % 2 * size // 2 for row in range(len(values))]]
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _settings(writer, family, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(1024)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if family == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    layers = list(config.per_layer_config) if family == "gemma4" else [config]
    rope = config.rope_parameters
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count_kv(
        [layer.num_key_value_heads for layer in layers] if layers[1:] else config.num_key_value_heads
    )
    writer.add_key_length(layers[-1].head_dim)
    writer.add_value_length(layers[-1].head_dim)
    writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    if family.startswith("gemma"):
        writer.add_sliding_window(config.sliding_window)
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
        writer.add_sliding_window_pattern(sliding if family == "gemma4" else 2)
        writer.add_final_logit_softcapping(config.final_logit_softcapping or 0)
    if family == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
    if family == "gemma4":
        writer.add_key_length_swa(layers[0].head_dim)
        writer.add_value_length_swa(layers[0].head_dim)
        writer.add_rope_dimension_count(layers[-1].head_dim)
        writer.add_rope_dimension_count_swa(layers[0].head_dim)
        writer.add_shared_kv_layers(config.num_kv_shared_layers)
        writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
        pairs = np.arange(layers[-1].head_dim // 2)  # a global head rotates only its first quarter
        writer.add_tensor("rope_freqs.weight", np.where(pairs < len(pairs) // 4, 1, 1e30).astype(np.float32))


def _vocabulary(writer, tokenizer):
    words = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = sorted(words["vocab"], key=words["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    special = tokenizer.get_added_vocab()
    writer.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges([" ".join(pair) for pair in words["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_bos_token_id(tokenizer.bos_token_id)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


@contextmanager
def started(command, log):
    """The server's address, once it answers."""
    address = f"http://{command[command.index('--host') + 1]}:{command[command.index('--port') + 1]}"
    with log.open("w") as file, subprocess.Popen([*command, *_IN_FLOAT32], stdout=file, stderr=file) as process:
        try:
            while not _healthy(address):
                assert process.poll() is None, log.read_text(errors="replace")[-2000:]
                time.sleep(0.05)
            yield address
        finally:
            process.kill()


def _healthy(address):
    with suppress(httpx.TransportError):
        return httpx.get(f"{address}/health", trust_env=False, verify=False).is_success
