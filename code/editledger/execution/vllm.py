"""vLLM: adapters are loaded while it runs, and chosen by a request's `model`."""

import json
import threading
from collections.abc import Collection, Sequence
from pathlib import Path

from editledger.adapters.factors import stack
from editledger.errors import BadInput, Unfinished
from editledger.execution.adapter_cache import Form, for_vllm
from editledger.execution.http_client import HttpClient
from editledger.execution.server_api import Launch
from editledger.models.checkpoint import read_json
from editledger.models.footprint import weight_bytes
from editledger.models.tokens import Ids
from editledger.record.files import Json

_SHORTEST_CONTEXT = 2048
"""Room for the probe and for the passages of a guardrail."""
# By a mark in the chat template. A Llama may speak any of these, and vLLM will not start with the wrong one.
_TOOL_PARSERS = {
    "<|tool_call>": "gemma4",
    "<function=": "qwen3_coder",
    "<tool_call>": "hermes",
    "[TOOL_CALLS]": "mistral",
    "<|python_start|>": "llama4_pythonic",
    "ipython": "llama3_json",
}
_REASONING_PARSERS = {"<|channel>": "gemma4", "<think>": "qwen3"}
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# Left out, these would come from the base's generation_config.json.
_WHOLE_DISTRIBUTION = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


class Vllm:
    """The requests of vLLM's OpenAI-compatible server."""

    form: Form = "vllm"
    probe_stride = 1

    def __init__(self, client: HttpClient) -> None:
        self._client = client
        self._attached: set[Path] = set()
        self._loading = threading.Lock()

    def attach(self, adapters: Collection[Path]) -> bool:
        with self._loading:
            missing = self._unlisted(adapters)
            for adapter in missing:
                body = {"lora_name": adapter.name, "lora_path": str(adapter)}
                response = self._client.send("/v1/load_lora_adapter", body, expected=(400, 404))
                if not response.is_success and self._unlisted([adapter]):  # or else another client was quicker
                    raise BadInput(
                        f"vLLM did not load {adapter.name} ({self._client.quote(response)}). Start it with the "
                        "command that `editledger server` prints, where it can read this machine's adapters."
                    )
            kept = self._attached.isdisjoint(missing)
            self._attached.update(adapters)
            return kept

    def _unlisted(self, adapters: Collection[Path]) -> list[Path]:
        listed = {model["id"] for model in self._client.send("/v1/models").json()["data"]}
        return [adapter for adapter in dict.fromkeys(adapters) if adapter.name not in listed]

    def selector(self, adapter: Path | None) -> Json:
        return {"model": adapter.name if adapter else self._client.served_model()}

    def _ask(self, adapter: Path | None, **body: object) -> Json:
        for _ in range(self._client.settings.retries + 1):
            response = self._client.send("/v1/completions", self.selector(adapter) | body, expected=(400, 404))
            if response.is_success:
                return dict(response.json()["choices"][0])
            if response.status_code == 400:
                said = self._client.quote(response)
                if "maximum context length" in said or "maximum model length" in said:
                    raise _too_short(said)
                raise BadInput(f"The server refused /v1/completions ({said}).")
            self.attach(list(self._attached))  # a restart forgets every adapter
        raise Unfinished("The server keeps losing its adapters. The same command resumes the run.")

    def complete(
        self, adapter: Path, prompt: Ids, budget: int, stops: Collection[int], temperature: float, seed: int
    ) -> Ids:
        choice = self._ask(
            adapter,
            prompt=prompt,
            max_tokens=budget,
            stop_token_ids=sorted(stops),
            temperature=temperature,
            seed=seed,
            return_token_ids=True,
            **_WHOLE_DISTRIBUTION,
        )
        if choice.get("finish_reason") == "length" and len(choice["token_ids"]) < budget:
            raise _too_short(f"a reply was cut at {len(prompt) + len(choice['token_ids'])} tokens with its prompt")
        return list(choice["token_ids"])

    def log_probs(self, adapter: Path | None, tokens: Ids, positions: Sequence[int]) -> list[float]:
        scored = self._ask(adapter, prompt=tokens, max_tokens=1, temperature=0, prompt_logprobs=0)["prompt_logprobs"]
        return [scored[at][str(tokens[at])]["logprob"] for at in positions]


def _too_short(evidence: str) -> BadInput:
    return BadInput(
        f"The server's --max-model-len is too short for these tasks ({evidence}). "
        "Start it with a larger one, as `editledger server` prints, and the same command resumes the run."
    )


def launch_command(launch: Launch) -> list[str]:
    architecture = launch.checkpoint.architecture
    if not architecture.family.vllm_lora:
        raise BadInput(f'vLLM has no adapters for {architecture.model_type}. Use kind = "llama.cpp", or run locally.')
    return [
        *("env", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", "vllm", "serve"),
        *_base_options(launch),
        *("--generation-config", "vllm"),
        *("--max-model-len", _length(launch)),
        *_card_options(launch),
        *_chat_options(launch),
        *_lora_options(launch),
    ]


def _base_options(launch: Launch) -> list[str]:
    base, checkpoint = launch.base, launch.checkpoint
    if checkpoint.folder.name == base.revision:
        options = [base.model, "--revision", checkpoint.folder.name]
    else:
        options = [str(checkpoint.folder)]
    if "text_config" in checkpoint.config:  # or else it wants the processor's files, and memory for the towers
        options.append("--language-model-only")
    if checkpoint.quantised:
        options += ["--quantization", "bitsandbytes"]
    return [*options, "--dtype", "bfloat16" if base.dtype == "float32" else base.dtype]  # LoRA has no float32 kernels


def _length(launch: Launch) -> str:
    """It will not start unless one request of this length fits, and a base's whole context seldom does."""
    if launch.longest is None:
        return "auto"
    length = max(launch.longest + 1, _SHORTEST_CONTEXT)  # a score is asked for with one new token
    return str(min(length, launch.checkpoint.text_config.get("max_position_embeddings") or length))


def _card_options(launch: Launch) -> list[str]:
    checkpoint, cards = launch.checkpoint, launch.cards
    if cards is None:
        from editledger.models.devices import choose_devices

        cards = len(choose_devices(None, weight_bytes(checkpoint, "bfloat16")))
    if cards == 1:
        return []
    # NF4 matrices cannot be split, and heads only evenly.
    by_layer = checkpoint.quantised or checkpoint.text_config.get("num_attention_heads", 1) % cards
    return ["--pipeline-parallel-size" if by_layer else "--tensor-parallel-size", str(cards)]


def _chat_options(launch: Launch) -> list[str]:
    if not launch.tools:
        return []
    family = launch.checkpoint.architecture.family
    template = _chat_template(launch.checkpoint.folder)
    tools = _marked(template, _TOOL_PARSERS) or family.tool_parser or "hermes"
    reasoning = _marked(template, _REASONING_PARSERS) or family.reasoning_parser
    options = ["--enable-auto-tool-choice", "--tool-call-parser", tools]
    if reasoning:
        options += ["--reasoning-parser", reasoning]
    if launch.base.template:
        options += ["--default-chat-template-kwargs", json.dumps(launch.base.template)]
    return options


def _chat_template(folder: Path) -> str:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text("utf-8")
    settings = folder / "tokenizer_config.json"
    return str(read_json(settings).get("chat_template")) if settings.is_file() else ""


def _marked(template: str, parsers: dict[str, str]) -> str | None:
    return next((parser for mark, parser in parsers.items() if mark in template), None)


def _lora_options(launch: Launch) -> list[str]:
    arms = [
        for_vllm(stack([cache.champion, increment]), launch.checkpoint)
        for cache in launch.caches
        for increment in cache.increments.values()
    ]
    rank = max(factors.rank for arm in arms for factors in arm.values())
    if rank > _RANKS[-1]:
        raise BadInput(f"vLLM serves adapters up to rank {_RANKS[-1]}, and these have rank {rank}.")
    # Every matrix of the blocks is named, or a later entry's update to another would be dropped without a word.
    paths = {path for arm in arms for path in arm} | launch.checkpoint.block_weights.keys()
    return [
        "--enable-lora",
        # Left to itself it wraps the head too, and its CPU build then dies at the first scored prompt.
        *("--lora-target-modules", *sorted({path.rpartition(".")[2] for path in paths})),
        *("--max-lora-rank", str(next(allowed for allowed in _RANKS if allowed >= rank))),
        *("--max-loras", str(len(arms))),  # by default, arms would take turns
    ]
