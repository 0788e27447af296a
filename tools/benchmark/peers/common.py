"""Loading and batching, with the settings that make transformers and PEFT fastest."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmark.child import Json
from editledger.models.kernels import tune_linears

Ids = list[int]


def load(job: Json, attention: str = "sdpa") -> Any:
    return with_our_kernels(load_stock(job, attention), job)


def with_our_kernels(model: Any, job: Json) -> Any:
    """The matrix kernels that editledger would use here. The weights stay, for an adapter to be merged into."""
    if not job["stock"]:
        layers = [module for name, module in model.named_modules() if "lora_" not in name]
        tune_linears([layer for layer in layers if not hasattr(layer, "base_layer")], getattr(torch, job["dtype"]))
    return model


def load_stock(job: Json, attention: str = "sdpa") -> Any:
    dtype = getattr(torch, job["dtype"])
    model = AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=dtype, device_map={"": job["device"]}, attn_implementation=attention
    )
    return in_stated_precision(model.eval().requires_grad_(False), dtype)


def in_stated_precision(model: Any, dtype: torch.dtype) -> Any:
    for parameter in model.parameters():  # beside NF4 matrices, transformers leaves weights in their stored dtype
        if parameter.dtype == torch.bfloat16 and not hasattr(parameter, "quant_state"):
            parameter.data = parameter.data.to(dtype)
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype, module.compute_type_is_set = dtype, True
            if dtype != torch.bfloat16:  # this NF4 kernel computes in bfloat16
                module.support_avx512bf16_for_cpu = False
    return model


def load_tokenizer(job: Json) -> Any:
    return AutoTokenizer.from_pretrained(job["model"])


def raw(tokenizer: Any, texts: Sequence[str]) -> list[Ids]:
    bos = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    return [bos + ids for ids in tokenizer(list(texts), add_special_tokens=False).input_ids]


def prompts_of(tokenizer: Any, tasks: Sequence[Json]) -> list[Ids]:
    if not tokenizer.chat_template:
        return raw(tokenizer, [task["prompt"] for task in tasks])
    chats = [[{"role": "user", "content": task["prompt"]}] for task in tasks]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]


def patching_inputs(job: Json) -> tuple[Tensor, Tensor, Tensor]:
    """The clean and the corrupt prompts' tokens, and each item's answer and foil as [items, 2]."""
    tokenizer, items = load_tokenizer(job), job["items"]
    clean, corrupt = (torch.tensor(raw(tokenizer, [item[side] for item in items])) for side in ("clean", "corrupt"))
    words = [tokenizer.encode(item["answer"] + item["foil"], add_special_tokens=False) for item in items]
    return clean, corrupt, torch.tensor(words)


def with_adapters(model: Any, job: Json) -> Any:
    """The edit is PEFT's default adapter, and each control has its own name."""
    if not isinstance(model, PeftModel):
        model = PeftModel.from_pretrained(model, job["arms"]["edit"])
    for arm, folder in job["arms"].items():
        if folder and arm != "edit":
            model.load_adapter(folder, arm)
    return model.eval()


def adapter_name(job: Json, arm: str) -> str:
    return "default" if arm == "edit" else arm if job["arms"][arm] else "__base__"


@contextmanager
def as_arm(model: PeftModel, job: Json, arm: str) -> Iterator[None]:
    if not job["arms"][arm]:
        with model.disable_adapter():
            yield
        return
    model.set_adapter(adapter_name(job, arm))
    # Merged, an adapter costs nothing; but bfloat16 and NF4 weights would round the update away.
    if job["dtype"] != "float32" or getattr(model.config, "quantization_config", None):
        yield
        return
    edited = [module.base_layer for module in model.modules() if hasattr(module, "base_layer")]
    before = [layer.forward for layer in edited]
    model.merge_adapter()
    with_our_kernels(torch.nn.ModuleList(edited), job)
    yield
    model.unmerge_adapter()
    for layer, forward in zip(edited, before, strict=True):
        layer.forward = forward


def by_length(sequences: Sequence[Ids], size: int) -> list[list[int]]:
    """Batches of indices, with little padding."""
    order = sorted(range(len(sequences)), key=lambda i: -len(sequences[i]))
    return [order[first : first + size] for first in range(0, len(order), size)]


def padded(sequences: Sequence[Ids], side: str = "right", value: int = 0) -> Tensor:
    """On the right a causal model needs no mask, which lets SDPA take its fastest path."""
    rows = [torch.tensor(ids) for ids in sequences]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)


def log_probs(model: Any, hidden: Tensor) -> Tensor:
    """From normed final states, so that only scored positions are projected."""
    logits: Tensor = model.get_output_embeddings()(hidden)
    if cap := getattr(model.config.get_text_config(), "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    return logits.log_softmax(-1, dtype=torch.float32)
