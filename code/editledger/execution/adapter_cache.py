"""Each arm as a file for another program to load."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from editledger.adapters.factors import Adapter, scaled, stack
from editledger.adapters.gguf import gguf_bytes
from editledger.adapters.lora import lora_files, write_folder
from editledger.errors import BadInput
from editledger.models.architectures import is_experts
from editledger.models.checkpoint import Checkpoint
from editledger.record.files import cache_folder, sha256, sha256_folder, write_atomic
from editledger.schema.arms import Arm

AMPLIFICATION = 16
Form = Literal["peft", "vllm", "gguf"]


@dataclass(frozen=True)
class AdapterCache:
    """Writes each arm into the cache. Servers know an adapter by its name and path, so both carry its hash."""

    checkpoint: Checkpoint
    model: str
    champion: Adapter
    increments: dict[str, Adapter]
    _written: dict[tuple[str, Form, bool], Path] = field(default_factory=dict)

    def path(self, arm: str, form: Form = "peft", *, amplified: bool = False) -> Path:
        """A folder or a GGUF file that holds the champion joined with the arm's increment."""
        if (arm, form, amplified) not in self._written:
            increment, name = self.increments[arm], str(Arm(arm).own_name)
            if amplified:
                increment, name = scaled(increment, AMPLIFICATION), f"{name}-x{AMPLIFICATION}"
            self._written[arm, form, amplified] = self._write(stack([self.champion, increment]), name, form)
        return self._written[arm, form, amplified]

    def _write(self, adapter: Adapter, name: str, form: Form) -> Path:
        folder = cache_folder().resolve() / "served"
        if form == "gguf":
            data = gguf_bytes(adapter, self.checkpoint)
            path = folder / f"{name}-{sha256(data)[:16]}.gguf"
            write_atomic(path, data)
            return path
        if form == "vllm":
            adapter = for_vllm(adapter, self.checkpoint)
        files = lora_files(adapter, self.model, self.checkpoint)
        digest = sha256_folder({file: sha256(data) for file, data in files.items()})
        path = folder / f"{name}-{digest[:16]}"
        write_folder(path, files)
        return path


def for_vllm(adapter: Adapter, checkpoint: Checkpoint) -> Adapter:
    """Where one matrix gives both keys and values, vLLM holds two copies of it, and each needs the update."""
    if any(map(is_experts, adapter)):
        raise BadInput(
            'Updates to experts are not served through vLLM. Run locally, or take "experts" out of `writers`.'
        )
    if not checkpoint.text_config.get("attention_k_eq_v"):
        return adapter
    values = {path.replace(".k_proj", ".v_proj"): own for path, own in adapter.items() if path.endswith(".k_proj")}
    return adapter | {path: factors for path, factors in values.items() if path not in checkpoint.block_weights}
