"""Tiny random models of the real classes, with a small tokenizer that has a chat template."""

import json
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL = ["<pad>", "<eos>", "<bos>", "<turn>", "<image>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n"
    "{% if m.reasoning and loop.last %}({{ m.reasoning }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %} call:{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<eos>{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
DATA = Path(__file__).parent / "data"
VOCABULARY = 400
FAMILIES = ["gpt2", "llama", "qwen3", "gemma2", "gemma3_text", "gemma3", "gemma4_text", "gemma4"]


@cache
def tokenizer():
    prose = (DATA / "tokenizer-text.txt").read_text()
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=SPECIAL, initial_alphabet=alphabet)
    core.train_from_iterator([prose], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", bos_token="<bos>", chat_template=TEMPLATE
    )


def config(family, layers=4, **changes):
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    if family == "gpt2":
        return transformers.GPT2Config(**{**ids, "n_embd": 64, "n_layer": layers, "n_head": 4} | changes)
    text = ids | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": layers, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32768}
    alternating = [("sliding_attention", "full_attention")[i % 2] for i in range(layers)]
    windowed = {"sliding_window": 4, "layer_types": alternating}
    gemma4 = windowed | {
        "global_head_dim": 32,
        "final_logit_softcapping": 3.0,
        "vocab_size_per_layer_input": VOCABULARY,
    }
    text |= {
        "llama": {},
        "qwen3": windowed | {"use_sliding_window": True},
        "gemma2": windowed | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        "gemma3_text": windowed,
        "gemma3": windowed,
        "gemma4_text": gemma4 | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 64},
        "gemma4": gemma4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    }.get(family, {}) | changes
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "gemma3":
        vision |= {"image_size": 28, "patch_size": 14}
        return transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=4
        )
    if family == "gemma4":
        vision |= {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
        return transformers.Gemma4Config(text_config=text, vision_config=vision, audio_config=None, image_token_id=4)
    return transformers.AutoConfig.for_model(family, **text)


def auto_class(settings):
    """A multimodal model is saved and loaded whole, as its makers publish it."""
    whole = type(settings) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM


def save(folder, family, layers=4, dtype=torch.float32, shard="1GB", words=None, **changes):
    return save_random(folder, config(family, layers, **changes), dtype, shard, words)


def save_random(folder, settings, dtype=torch.float32, shard="1GB", words=None):
    """Weights are large enough, and norms uneven enough, that a wrong mask or gain shows in the logits."""
    torch.manual_seed(0)
    model = auto_class(settings).from_config(settings)
    with torch.no_grad():
        for name, values in model.state_dict().items():
            if values.is_floating_point() and (values.ndim == 2 or "experts" in name):
                values.normal_(0, 0.12)
            elif "layer_scalar" in name:
                values.uniform_(0.6, 1.1)
            elif values.ndim == 1 and values.is_floating_point():
                values.add_(0.2 * torch.randn_like(values))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (words or tokenizer()).save_pretrained(folder)
    return folder


def plain(folder, dtype=torch.float32):
    """The independent reference: stock transformers with eager attention."""
    settings = transformers.AutoConfig.from_pretrained(folder)
    if "quantization_config" in json.loads((folder / "config.json").read_text()):
        settings.quantization_config["bnb_4bit_compute_dtype"] = str(dtype).removeprefix("torch.")
    model = auto_class(settings).from_pretrained(
        folder, config=settings, dtype=dtype, attn_implementation="eager", device_map={"": "cpu"}
    )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model.eval().requires_grad_(False)


def plain_log_probs(model, tokens):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0].float().log_softmax(-1)
