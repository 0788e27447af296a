"""llama.cpp's server: adapters are loaded at its start, and chosen by their place in its list."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path, PureWindowsPath

from editledger.errors import BadInput, some
from editledger.execution.adapter_cache import Form
from editledger.execution.http_client import HttpClient
from editledger.execution.server_api import Launch
from editledger.models.tokens import Ids
from editledger.record.files import Json
from editledger.schema.arms import Arm

# The server parses every reply as chat, and answers 500 to bytes that are not UTF-8. This parser reads nothing.
_NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})


class LlamaCpp:
    """The requests of llama-server's own API."""

    form: Form = "gguf"
    probe_stride = 5  # it scores only generated tokens, so each costs a request

    def __init__(self, client: HttpClient) -> None:
        self._client = client
        self._places: dict[Path, int] = {}

    def attach(self, adapters: Collection[Path]) -> bool:
        listed = {PureWindowsPath(own["path"]).name: own["id"] for own in self._client.send("/lora-adapters").json()}
        if missing := [adapter.name for adapter in adapters if adapter.name not in listed]:
            raise BadInput(
                f"llama-server was started without {some(missing, 3)}. "
                "Start it with the command that `editledger server` prints for these entries."
            )
        places = {adapter: listed[adapter.name] for adapter in adapters}
        kept = all(self._places.get(adapter, place) == place for adapter, place in places.items())
        self._places |= places
        return kept

    def selector(self, adapter: Path | None) -> Json:
        """A cached prompt may have been computed under another adapter."""
        chosen = {"id": self._places[adapter], "scale": 1.0} if adapter else {"id": 0, "scale": 0.0}
        return {"lora": [chosen], "cache_prompt": False}

    def _ask(self, adapter: Path | None, **body: object) -> Json:
        fixed = {"samplers": ["temperature"], "chat_parser": _NO_PARSER}
        return dict(self._client.send("/completion", self.selector(adapter) | fixed | body).json())

    def complete(
        self, adapter: Path, prompt: Ids, budget: int, stops: Collection[int], temperature: float, seed: int
    ) -> Ids:
        answer = self._ask(
            adapter, prompt=prompt, n_predict=budget, temperature=temperature, seed=seed, return_tokens=True
        )
        return list(answer["tokens"])

    def log_probs(self, adapter: Path | None, tokens: Ids, positions: Sequence[int]) -> list[float]:
        return [self._forced(adapter, tokens[:at], tokens[at]) for at in positions]

    def _forced(self, adapter: Path | None, prompt: Ids, token: int) -> float:
        """A bias makes it generate the token, and it reports the log-probability from before the bias."""
        answer = self._ask(adapter, prompt=prompt, n_predict=1, temperature=0, n_probs=1, logit_bias=[[token, 1e4]])
        return float({own["id"]: own["logprob"] for own in answer["completion_probabilities"]}[token])


def launch_command(launch: Launch) -> list[str]:
    if not launch.gguf or not launch.gguf.is_file():
        raise BadInput("Give the base as a GGUF file with --gguf. llama.cpp's convert_hf_to_gguf.py makes one.")
    adapters = []
    for cache in launch.caches:
        for arm in cache.increments:
            adapters.append(cache.path(arm, "gguf"))
            if not Arm(arm).is_reference:  # the proof of liveness may need it, and none can be loaded later
                adapters.append(cache.path(arm, "gguf", amplified=True))
    quoted = [f'"{path}"' if "," in str(path) else str(path) for path in dict.fromkeys(adapters)]
    return [
        *("llama-server", "--model", str(launch.gguf.resolve())),
        *("--lora", ",".join(quoted)),
        *("--lora-init-without-apply", "--cache-ram", "0"),
    ]
