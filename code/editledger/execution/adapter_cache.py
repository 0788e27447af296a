"""Each arm as a file for another program to load."""

from dataclasses import dataclass, field
from pathlib import Path

from editledger.adapters.factors import Adapter, scaled, stack
from editledger.adapters.gguf import gguf_bytes
from editledger.adapters.lora import lora_files, write_folder
from editledger.models.checkpoint import Checkpoint
from editledger.record.files import cache_folder, sha256, sha256_folder, write_atomic
from editledger.schema.arms import Arm

AMPLIFICATION = 16


@dataclass(frozen=True)
class AdapterCache:
    """Servers cache by an adapter's name and path, so both carry its content's hash."""

    checkpoint: Checkpoint
    model: str
    champion: Adapter
    increments: dict[str, Adapter]
    _written: dict[tuple[str, bool, bool], Path] = field(default_factory=dict)

    def path(self, arm: str, *, gguf: bool = False, amplified: bool = False) -> Path:
        """A PEFT folder or a GGUF file that holds the champion joined with the arm's increment."""
        if (arm, gguf, amplified) not in self._written:
            increment = self.increments[arm]
            adapter = stack([self.champion, scaled(increment, AMPLIFICATION) if amplified else increment])
            stem = cache_folder().resolve() / "served" / (Arm(arm).own_name + f"-x{AMPLIFICATION}" * amplified)
            if gguf:
                data = gguf_bytes(adapter, self.checkpoint)
                write_atomic(path := Path(f"{stem}-{sha256(data)[:16]}.gguf"), data)
            else:
                files = lora_files(adapter, self.model, self.checkpoint)
                digest = sha256_folder({name: sha256(data) for name, data in files.items()})
                write_folder(path := Path(f"{stem}-{digest[:16]}"), files)
            self._written[arm, gguf, amplified] = path
        return self._written[arm, gguf, amplified]
