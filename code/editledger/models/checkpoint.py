"""A base as its stored bytes. Sizes and hashes come from here, never from a loaded model."""

import json
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from editledger.errors import BadInput, CheckFailed, some
from editledger.models import facts
from editledger.models.architectures import HEAD, Architecture, Writer, in_tower, is_experts
from editledger.models.matrices import Matrix, open_experts, open_matrix
from editledger.models.stored import Stored, in_parallel, read_header
from editledger.record.files import Json, sha256, sha256_file, sha256_json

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
_HEADS = "lm_head", "embed_out", "output_projection"
EMBEDDINGS = "embed_tokens", "wte", "embed_in", "word_embeddings", "embeddings", "tok_embeddings", "tokens_embed", "w"
_NEUTRAL_DECODING = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
}
"""Settings of generation_config.json that would change a reply, each with the value that does nothing."""


class Checkpoint:
    """A model's folder: its settings, its tensors as they are stored, and their hashes and norms."""

    def __init__(self, folder: Path, revision: str | None = None, original: Path | None = None) -> None:
        """A converted copy is known by its `original`'s settings, since its own depend on transformers' release."""
        self.folder = folder
        self.original = original or folder
        self.revision = revision
        self.config = read_json(folder / "config.json")
        self.text_config: Json = self.config.get("text_config") or self.config
        self.quantised = bool(self.config.get("quantization_config"))
        _refuse_other_quantisation(self.config.get("quantization_config"))
        self.files = weight_files(folder)
        self.tensors: dict[str, Stored] = {k: v for file in self.files for k, v in read_header(file).items()}
        self.architecture = Architecture(self.config, self.tensors)
        self.layers = self.architecture.layers

    def respelt(self, blocks: str) -> "Checkpoint":
        """The same base, with its blocks under another path."""
        other = Checkpoint(self.folder, self.revision, self.original)
        other.architecture = Architecture(self.config, self.tensors, blocks)
        return other

    @cached_property
    def block_weights(self) -> dict[str, str]:
        """The stored name of every linear matrix of the text decoder's blocks, by its path in memory.

        Experts may be stored apart, and then this is the first one's name.
        """
        return {path: names[0] for path, names in self.architecture.matrices.items()}

    def writers(self, layers: Iterable[int], kinds: Iterable[str]) -> tuple[list[Writer], list[str]]:
        """The writers of these kinds (attn, mlp, experts) in these layers, and sentences about those left out."""
        return self.architecture.writers(layers, kinds)

    def matrix(self, path: str) -> Matrix:
        architecture = self.architecture
        if path == HEAD and (name := self.head_name or self.embeddings_name):
            return open_matrix(name, self.tensors, False)
        if path not in self.block_weights:
            raise BadInput(f"This {architecture.model_type} base has no linear matrix {path}.")
        if is_experts(path):
            return open_experts(architecture.matrices[path], self.tensors, architecture.family.experts_transposed)
        return open_matrix(self.block_weights[path], self.tensors, architecture.transposed)

    @cached_property
    def head_name(self) -> str | None:
        """None where the head is tied to the embeddings, and stored only as those."""
        return self._named(_HEADS)

    @cached_property
    def embeddings_name(self) -> str | None:
        return self._named(EMBEDDINGS)

    @property
    def embeddings(self) -> Stored | None:
        return self.tensors.get(self.embeddings_name or "")

    def _named(self, modules: Iterable[str]) -> str | None:
        names = (name for module in modules for name in self.tensors if f".{name}".endswith(f".{module}.weight"))
        return next((name for name in names if not in_tower(name)), None)

    @cached_property
    def ignored_decoding(self) -> Json:
        """What generation_config.json asks for and no run does, as a note for the record. It is empty if nothing is."""
        file = self.folder / "generation_config.json"
        asked = read_json(file) if file.is_file() else self.config
        ignored = [
            f"{name} = {str(asked[name])[:40]}"
            for name, neutral in _NEUTRAL_DECODING.items()
            if asked.get(name) not in (None, neutral)
        ]
        return {"decoding": f"ignores the base's {', '.join(ignored)}"} if ignored else {}

    @cached_property
    def hashes(self) -> dict[str, str]:
        """SHA256 of each tensor, and of each file of settings."""
        largest_first = sorted(self.tensors, key=lambda name: self.tensors[name].start - self.tensors[name].end)
        tensors = self._remembered("hashes", largest_first, lambda name: self.tensors[name].sha256())
        files = {name: sha256_file(self.original / name) for name in SETTINGS if (self.original / name).is_file()}
        return dict(sorted((tensors | files).items()))

    @cached_property
    def digest(self) -> str:
        return sha256_json(self.hashes)

    @cached_property
    def squared_norms(self) -> dict[str, float]:
        """Of every matrix of the blocks, experts included."""

        def squared_norm(name: str) -> float:
            matrix = self.matrix(name) if name in self.block_weights else open_experts([name], self.tensors, False)
            return matrix.squared_norm()

        norms = self._remembered("norms", [*self.block_weights, *self.architecture.expert_inputs], squared_norm)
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
        differing = sorted(
            name for name in frozen.keys() | self.hashes.keys() if frozen.get(name) != self.hashes.get(name)
        )
        if not differing:
            return
        if all(frozen.get(name) in self._hashes_with_other_line_ends(name) for name in differing):
            raise CheckFailed(
                f"The line ends of the base's {some(differing)} have changed since the freeze, as git's autocrlf "
                "changes them. Put `* -text` in a .gitattributes in the model's folder, and check the files out again."
            )
        raise CheckFailed(f"This is not the base that was frozen: it differs in {some(differing)}.")

    def _hashes_with_other_line_ends(self, name: str) -> list[str]:
        if name not in SETTINGS or name not in self.hashes:
            return []
        unix = (self.original / name).read_bytes().replace(b"\r\n", b"\n")
        return [sha256(unix), sha256(unix.replace(b"\n", b"\r\n"))]

    def _remembered(self, what: str, names: list[str], compute: Callable[[str], Any]) -> Json:
        # A change time cannot be set back, so no rewritten file finds its old figures.
        stats = [(str(file.resolve()), file.stat()) for file in self.files]
        key = [(path, s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]
        file = facts.place(what, [key, names])
        return facts.remembered(file, lambda: dict(zip(names, in_parallel(compute, names), strict=True)))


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
    return [folder / name for name in shard_names(folder / INDEX)]


def tokenizer_files(folder: Path) -> list[Path]:
    return [folder / name for name in ("tokenizer.json", "tokenizer.model", "vocab.json") if (folder / name).is_file()]


def shard_names(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not files or not isinstance(files, dict):
        raise BadInput(f"{INDEX} in {index.parent.name} has no weight_map. Fetch it again.")
    names = sorted(set(map(str, files.values())))
    if stray := [name for name in names if Path(name).name != name]:
        raise BadInput(f"{INDEX} names a file outside the model's folder: {stray[0]}.")
    return names


def _refuse_other_quantisation(settings: Json | None) -> None:
    if not settings:
        return
    method = settings.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes":
        method += " int8" if settings.get("load_in_8bit") else f" {settings.get('bnb_4bit_quant_type', 'fp4')}"
    if method != "bitsandbytes nf4":
        raise BadInput(
            f"The base is quantised with {method}. Of quantised formats, only bitsandbytes NF4 is read. "
            'Use a copy in bfloat16, with quantize = "nf4" if memory is short.'
        )
