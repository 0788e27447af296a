"""A base's tokenizer and the limits of what it reads. Once they are known, loading them imports no torch."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from editledger.errors import BadInput
from editledger.formats.tables import LFS_POINTER
from editledger.models import facts
from editledger.models.checkpoint import SETTINGS, Checkpoint, tokenizer_files
from editledger.record.files import sha256, sha256_file


@dataclass(frozen=True)
class Loaded:
    """transformers' tokenizer, with what the model's configuration says of its input."""

    tokenizer: Any
    vocabulary: int
    positions: int | None


def load_tokenizer(checkpoint: Checkpoint) -> Loaded:
    """transformers needs torch to choose a tokenizer's class, and not to load it. So its choice is remembered."""
    import transformers

    folder = checkpoint.folder
    settings = {name: sha256_file(folder / name) for name in SETTINGS if (folder / name).is_file()}
    file = facts.place("tokenizers", [settings, version("transformers"), version("tokenizers")])
    known = facts.recall(file)
    if known:
        tokenizer = _load(getattr(transformers, known["class"]), folder)
        if _pipeline(tokenizer) == known["pipeline"]:
            return Loaded(tokenizer, known["vocabulary"], known["positions"])
    from editledger.models.skeleton import model_config

    config = model_config(checkpoint).get_text_config()
    tokenizer = _load(transformers.AutoTokenizer, folder)
    limits = {"vocabulary": config.vocab_size, "positions": getattr(config, "max_position_embeddings", None)}
    if hasattr(tokenizer, "backend_tokenizer") and hasattr(transformers, type(tokenizer).__name__):
        facts.remembered(file, lambda: limits | {"class": type(tokenizer).__name__, "pipeline": _pipeline(tokenizer)})
    return Loaded(tokenizer, **limits)


def _pipeline(tokenizer: Any) -> str:
    """The hash of all that turns text into tokens."""
    return sha256(tokenizer.backend_tokenizer.to_str().encode())


def _load(loader: Any, folder: Path) -> Any:
    files = tokenizer_files(folder)
    if not files:
        raise BadInput(f"The model {folder.name} has no tokenizer. Save one into its folder.")
    try:
        return loader.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises nothing narrower
        for file in files:
            if file.read_bytes().startswith(LFS_POINTER.encode()):
                raise BadInput(
                    f"{file.name} of the model {folder.name} is a Git LFS pointer, not the file. Run `git lfs pull`."
                ) from None
        raise BadInput(
            f"The tokenizer of the model {folder.name} cannot be loaded ({type(error).__name__}: {error}). "
            f"If {files[0].name} or tokenizer_config.json is damaged or cut short, copy it again."
        ) from None
