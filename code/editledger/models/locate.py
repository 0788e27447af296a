"""From an entry's [base] to a checkpoint on this machine."""

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from editledger.errors import BadInput
from editledger.models.architectures import architecture
from editledger.models.checkpoint import INDEX, SETTINGS, Checkpoint, weight_files
from editledger.schema.base import Base


def locate(base: Base, root: Path) -> Checkpoint:
    """Look for a folder, then for one of that name in $EDITLEDGER_MODELS, then on the hub."""
    named = Path(base.model).expanduser()
    places = [root / named]
    if shelf := os.environ.get("EDITLEDGER_MODELS"):
        places.append(Path(shelf) / named.name)
    if folder := next((place for place in places if (place / "config.json").is_file()), None):
        checkpoint = Checkpoint(folder, base.revision)
    elif places[0].is_dir() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", base.model):
        raise BadInput(
            f"There is no model (no config.json) in {base.model}. If it lies elsewhere on this machine, "
            f"set EDITLEDGER_MODELS to the folder that holds {named.name}."
        )
    else:
        folder = _from_hub(base)
        checkpoint = Checkpoint(folder, folder.name)
    architecture(checkpoint.config.get("model_type", ""), base.dtype)
    if base.quantize and not checkpoint.config.get("quantization_config"):
        from editledger.models.nf4 import converted

        return converted(checkpoint)
    return checkpoint


def _from_hub(base: Base) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    wanted = [*SETTINGS, INDEX, "model.safetensors", "model-*-of-*.safetensors"]
    fetch = partial(snapshot_download, base.model, revision=base.revision, allow_patterns=wanted)
    try:
        cached = None
        with suppress(errors.LocalEntryNotFoundError, BadInput):
            cached = weight_files(Path(fetch(local_files_only=True)))[0].parent
        if cached and cached.name == base.revision:
            return cached  # a commit cannot have moved
        folder = Path(fetch(tqdm_class=partial(tqdm, disable=True) if cached else None))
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
    weight_files(folder)
    return folder
