"""A base as its stored bytes. Sizes and hashes come from here, never from a loaded model."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from editledger.errors import BadInput, CheckFailed, some
from editledger.models.architectures import architecture, in_block
from editledger.models.matrices import Matrix, open_matrix
from editledger.models.stored import Stored, in_parallel, read_header
from editledger.record.files import Json, cache_folder, sha256_file, sha256_json, write_atomic

# With the tensors, these decide what the model says.
SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
INDEX = "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, folder: Path, revision: str | None = None, original: Path | None = None) -> None:
        """A converted copy is known by its `original`'s settings, since its own depend on transformers' release."""
        self.folder, self._original = folder, original or folder
        self.revision = revision
        self.config = read_json(folder / "config.json")
        self.architecture = architecture(self.config.get("model_type", ""))
        _refuse_other_quantisation(self.config.get("quantization_config"))
        self.files = weight_files(folder)
        self.tensors: dict[str, Stored] = {k: v for file in self.files for k, v in read_header(file).items()}
        self.layers = 1 + max((found[0] for name in self.tensors if (found := in_block(name))), default=-1)
        if not self.layers:
            raise BadInput(f"Models of type {self.config.get('model_type')!r} are not supported: no blocks found.")

    @cached_property
    def block_weights(self) -> dict[str, str]:
        """The stored name of every linear matrix of the text decoder's blocks, by its path in memory."""
        found = {}
        for name, stored in self.tensors.items():
            if not (place := in_block(name)):
                continue
            if ".experts." in name:
                raise BadInput(f"{name} belongs to a mixture of experts, whose writers cannot be edited.")
            if name.endswith(".weight") and len(stored.shape) == 2:
                found[place[0], place[1].removesuffix(".weight")] = name
        return {f"{self.architecture.blocks}.{layer}.{part}": found[layer, part] for layer, part in sorted(found)}

    def matrix(self, path: str) -> Matrix:
        if path == "lm_head":
            ends = ("lm_head.weight", "embed_tokens.weight", "wte.weight")
            return open_matrix(next(n for end in ends for n in self.tensors if n.endswith(end)), self.tensors, False)
        if path not in self.block_weights:
            raise BadInput(f"This {self.config.get('model_type')} base has no linear matrix {path}.")
        return open_matrix(self.block_weights[path], self.tensors, self.architecture.transposed)

    @cached_property
    def hashes(self) -> dict[str, str]:
        """SHA256 of each tensor, and of each file of settings."""
        largest_first = sorted(self.tensors, key=lambda name: self.tensors[name].start - self.tensors[name].end)
        tensors = self._remembered("hashes", largest_first, lambda name: self.tensors[name].sha256())
        files = {name: sha256_file(self._original / name) for name in SETTINGS if (self._original / name).is_file()}
        return dict(sorted((tensors | files).items()))

    @cached_property
    def digest(self) -> str:
        return sha256_json(self.hashes)

    @cached_property
    def squared_norms(self) -> dict[str, float]:
        norms = self._remembered("norms", list(self.block_weights), lambda path: self.matrix(path).squared_norm())
        if bad := [path for path, norm in norms.items() if not math.isfinite(norm)]:
            raise BadInput(f"The base holds values that are not finite, in {some(bad)}.")
        return norms

    def norm(self, path: str) -> float:
        known = self.squared_norms.get(path)
        return math.sqrt(self.matrix(path).squared_norm() if known is None else known)

    @property
    def network_norm(self) -> float:
        return math.sqrt(math.fsum(self.squared_norms.values()))

    def require(self, frozen: dict[str, str]) -> None:
        if differing := sorted(k for k in frozen.keys() | self.hashes.keys() if frozen.get(k) != self.hashes.get(k)):
            raise CheckFailed(f"This is not the base that was frozen: it differs in {some(differing)}.")

    def _remembered(self, what: str, names: list[str], compute: Callable[[str], Any]) -> Json:
        # A change time cannot be set back, so no rewritten file finds its old figures.
        stats = [(str(file.resolve()), file.stat()) for file in self.files]
        key = [(path, s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]
        path = cache_folder() / what / f"{sha256_json([key, names])}.json"
        with suppress(OSError, ValueError):
            return dict(json.loads(path.read_bytes()))
        figures = dict(zip(names, in_parallel(compute, names), strict=True))
        with suppress(OSError):  # without a cache, the next run is only slower
            write_atomic(path, json.dumps(figures).encode())
        return figures


def read_json(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_text("utf-8-sig")))
    except FileNotFoundError:
        raise BadInput(f"The folder {path.parent.name} has no {path.name}.") from None
    except (ValueError, TypeError) as error:
        raise BadInput(f"{path.name} in {path.parent.name} is not a JSON object: {error}.") from None


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if not (folder / INDEX).is_file():
        raise BadInput(f"The model {folder.name} has no model.safetensors. Pickled weights are never loaded.")
    names = sorted(set(read_json(folder / INDEX)["weight_map"].values()))
    if stray := [name for name in names if Path(name).name != name]:
        raise BadInput(f"{INDEX} names a file outside the model's folder: {stray[0]}.")
    return [folder / name for name in names]


def _refuse_other_quantisation(settings: Json | None) -> None:
    if not settings:
        return
    method = settings.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes":
        method += " int8" if settings.get("load_in_8bit") else f" {settings.get('bnb_4bit_quant_type', 'fp4')}"
    if method != "bitsandbytes nf4":
        raise BadInput(f"The base is quantised with {method}. Of quantised formats, only bitsandbytes NF4 is read.")
