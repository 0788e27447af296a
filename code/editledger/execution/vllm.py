"""vLLM: adapters are loaded while it runs, and chosen by a request's `model`."""

import threading
from collections.abc import Collection, Sequence
from pathlib import Path

from editledger.adapters.factors import stack
from editledger.errors import BadInput, Unfinished
from editledger.execution.http_client import HttpClient
from editledger.execution.server_api import Launch
from editledger.models.tokens import Ids
from editledger.record.files import Json

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# Left out, these would come from the base's generation_config.json.
_WHOLE_DISTRIBUTION = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


class Vllm:
    """The requests of vLLM's OpenAI-compatible server."""

    gguf = False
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

    def selector(self, adapter: Path) -> Json:
        return {"model": adapter.name}

    def _ask(self, adapter: Path, **body: object) -> Json:
        for _ in range(self._client.settings.retries + 1):
            response = self._client.send("/v1/completions", self.selector(adapter) | body, expected=[404])
            if response.is_success:
                return dict(response.json()["choices"][0])
            self.attach(list(self._attached))  # a restart forgets every adapter
        raise Unfinished(f"The server lost the adapter {adapter.name}. The same command resumes the run.")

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
        return list(choice["token_ids"])

    def log_probs(self, adapter: Path, tokens: Ids, positions: Sequence[int]) -> list[float]:
        scored = self._ask(adapter, prompt=tokens, max_tokens=1, temperature=0, prompt_logprobs=0)["prompt_logprobs"]
        return [scored[at][str(tokens[at])]["logprob"] for at in positions]


def launch_command(launch: Launch) -> list[str]:
    base, checkpoint = launch.base, launch.checkpoint
    if not checkpoint.architecture.family.vllm_lora:
        kind = checkpoint.architecture.model_type
        raise BadInput(f'vLLM has no adapters for {kind}. Use kind = "llama.cpp", or run locally.')
    # Our copy of a hub model lacks the processor files that vLLM wants of a multimodal one.
    on_hub = checkpoint.folder.name == base.revision
    model = [base.model, "--revision", checkpoint.folder.name] if on_hub else [str(checkpoint.folder)]
    arms = [stack([cache.champion, increment]) for cache in launch.caches for increment in cache.increments.values()]
    return command(model, base.dtype, max(f.rank for arm in arms for f in arm.values()), len(arms))


def command(base: Sequence[str], dtype: str, rank: int, arms: int) -> list[str]:
    if rank > _RANKS[-1]:
        raise BadInput(f"vLLM serves adapters up to rank {_RANKS[-1]}, and these have rank {rank}.")
    return [
        *("env", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", "vllm", "serve", *base),
        *("--dtype", "bfloat16" if dtype == "float32" else dtype),  # its LoRA kernels have no float32
        *("--generation-config", "vllm", "--enable-lora"),
        *("--max-lora-rank", str(next(allowed for allowed in _RANKS if allowed >= rank))),
        *("--max-loras", str(arms)),  # by default, arms would take turns
    ]
