"""From an entry's [base] to a checkpoint on this machine."""

import glob
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from editledger.errors import BadInput, some
from editledger.models.checkpoint import INDEX, SETTINGS, Checkpoint, shard_names, tokenizer_files, weight_files
from editledger.schema.base import Base


def locate(base: Base, root: Path) -> Checkpoint:
    """Look for a folder, then for one of that name in $EDITLEDGER_MODELS, then on the hub."""
    folder = _local_folder(base, root)
    if folder:
        checkpoint = Checkpoint(folder, base.revision)
    else:
        folder = _from_hub(base)
        checkpoint = Checkpoint(folder, folder.name)
    if base.dtype == "float16" and checkpoint.architecture.family.overflows_float16:
        raise BadInput('This base overflows in float16. Set dtype = "bfloat16" or "float32".')
    if base.quantize and not checkpoint.quantised:
        from editledger.models.nf4 import converted

        return converted(checkpoint)
    return checkpoint


def at_hand(base: Base, root: Path) -> Checkpoint | None:
    """The base as it is stored on this machine, if it is. Nothing is fetched or converted."""
    with suppress(BadInput):
        folder = _local_folder(base, root) or _cached(base)
        if folder:
            return Checkpoint(folder)
    return None


def _local_folder(base: Base, root: Path) -> Path | None:
    """None for a name that the hub may have."""
    named = Path(base.model).expanduser()
    places = [root / named]
    if models := os.environ.get("EDITLEDGER_MODELS"):
        places.append(Path(models) / named.name)
    for place in places:
        if (place / "config.json").is_file():
            return place
    if places[0].is_dir() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", base.model):
        raise BadInput(
            f"There is no model (no config.json) in {base.model}. If it lies elsewhere on this machine, "
            f"set EDITLEDGER_MODELS to the folder that holds {named.name}."
        )
    return None


def _from_hub(base: Base) -> Path:
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import tqdm

    try:
        cached = _cached(base)
        if cached and cached.name == base.revision:
            return cached  # a commit cannot have moved
        folder = _fetch(base, tqdm_class=partial(tqdm, disable=True) if cached else None)
    except errors.GatedRepoError:
        raise BadInput(f"{base.model} is gated: accept its terms on the hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise BadInput(f"{base.model} has no revision {base.revision!r} on the hub.") from None
    except (errors.HfHubHTTPError, errors.HFValidationError, errors.LocalEntryNotFoundError) as error:
        refused = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        status = refused.response.status_code if isinstance(refused, errors.HfHubHTTPError) else 0
        if 400 <= status < 429 or isinstance(error, errors.HFValidationError):
            raise BadInput(
                f"{base.model} is no folder, and the hub has no such model, or keeps it gated or private."
            ) from None
        raise BadInput(f"{base.model} is not on this machine, and the hub cannot be reached.") from None
    if absent := [file.name for file in weight_files(folder) if not file.is_file()]:
        raise BadInput(f"{base.model} lacks {some(absent, 2)}, and the hub cannot be reached or has no such file.")
    return folder


def _fetch(base: Base, **options: Any) -> Path:
    """The settings and the index, then whatever shards that names, from the same commit."""
    from huggingface_hub import snapshot_download

    wanted = [*SETTINGS, INDEX, "model.safetensors"]
    folder = Path(snapshot_download(base.model, revision=base.revision, allow_patterns=wanted, **options))
    if (folder / INDEX).is_file() and not (folder / "model.safetensors").is_file():
        shards = [glob.escape(name) for name in shard_names(folder / INDEX)]
        snapshot_download(base.model, revision=folder.name, allow_patterns=shards, **options)
    return folder


def _cached(base: Base) -> Path | None:
    """The hub's snapshot on this machine, unless another program fetched only a part of it."""
    from huggingface_hub import errors

    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError, BadInput):
        folder = _fetch(base, local_files_only=True)
        weights = all(file.is_file() for file in weight_files(folder))
        if weights and tokenizer_files(folder) and (folder / "config.json").is_file():
            return folder
    return None
