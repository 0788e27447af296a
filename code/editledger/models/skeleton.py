"""A base as transformers would build it, without weights, and what that shows before anything is loaded."""

import math
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from editledger.errors import BadInput, some
from editledger.models.architectures import is_experts
from editledger.models.checkpoint import Checkpoint


def model_config(checkpoint: Checkpoint) -> Any:
    model_class(checkpoint)
    try:
        return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # its validators raise classes of their own
        raise BadInput(f"transformers refuses the config.json of {checkpoint.folder.name}: {gist(error)}") from None


def model_class(checkpoint: Checkpoint) -> Any:
    """A multimodal base is loaded whole, so that its adapters have the paths that its users and servers know."""
    kind = checkpoint.architecture.model_type
    wrapped = "language_model" in checkpoint.architecture.blocks
    if wrapped and kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    if kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise BadInput(f"transformers has no language model of type {kind!r}, and its own code is never run.")
    return transformers.AutoModelForCausalLM


def skeleton(checkpoint: Checkpoint) -> Any:
    """The model on the meta device, with no layer quantised."""
    config = model_config(checkpoint)
    try:
        with torch.device("meta"):
            return model_class(checkpoint).from_config(config, trust_remote_code=False, attn_implementation="eager")
    except Exception as error:  # a constructor can fail in any way on a config that it did not foresee
        raise BadInput(f"transformers cannot build the model {checkpoint.folder.name}: {gist(error)}") from None


def require_runnable(checkpoint: Checkpoint) -> None:
    """Refuse a base that the engine could not run, or whose adapters would miss their matrices. No weight is read."""
    refuse_family(checkpoint)
    require_fitting(skeleton(checkpoint), checkpoint)


def refuse_family(checkpoint: Checkpoint) -> None:
    if checkpoint.architecture.family.refusal:
        raise unsupported(checkpoint, checkpoint.architecture.family.refusal)


def require_fitting(model: Any, checkpoint: Checkpoint) -> None:
    """The model must have the blocks and the matrices that the stored names promise."""
    architecture, modules = checkpoint.architecture, dict(model.named_modules())
    if architecture.blocks not in modules or model.get_output_embeddings() is None:
        raise unsupported(checkpoint, f"transformers gives it no head, or no blocks at {architecture.blocks}")
    if len(modules[architecture.blocks]) != checkpoint.layers:
        raise misfit(checkpoint, [f"{len(modules[architecture.blocks])} layers where {checkpoint.layers} are stored"])
    writers = {writer.path for writer in architecture.every_writer}
    if not writers:
        raise unsupported(checkpoint, "its blocks have no attention or MLP output matrix that an adapter can reach")
    wrong = []
    for path in checkpoint.block_weights:
        shape = _shape(modules, path)
        if shape is None and path in writers:
            raise unsupported(checkpoint, f"transformers loads no linear matrix at {path}")
        stored = checkpoint.matrix(path).shape
        if shape and shape != stored:
            wrong.append(f"{path} as {list(shape)} where {list(stored)} is stored")
    embeddings = checkpoint.embeddings
    built = tuple(model.get_input_embeddings().weight.shape)
    if embeddings and embeddings.shape != built:
        wrong.append(f"embeddings of {list(built)} where {list(embeddings.shape)} are stored")
    if wrong:
        raise misfit(checkpoint, wrong)


def _shape(modules: dict[str, Any], path: str) -> tuple[int, int] | None:
    """As [out, in], if there is a matrix that can be hooked."""
    if is_experts(path):
        experts = modules.get(path.removesuffix(".down_proj"))
        if experts is None or not hasattr(experts, "is_transposed"):
            return None
        weight = experts.down_proj.mT if experts.is_transposed else experts.down_proj
        return weight.shape[1], math.prod(weight.shape[::2])
    module = modules.get(path)
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    return (module.nf, module.nx) if isinstance(module, Conv1D) else None


def linear_paths(model: Any) -> list[str]:
    return [path for path, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]


def unsupported(checkpoint: Checkpoint, reason: str) -> BadInput:
    return BadInput(
        f"Models of type {checkpoint.architecture.model_type!r} are not supported: {reason}. "
        "Choose a base from the table in docs/models.md, which also says how to add a family."
    )


def misfit(checkpoint: Checkpoint, differences: list[str]) -> BadInput:
    return BadInput(
        f"The config.json of {checkpoint.folder.name} does not fit its weights: it gives {some(differences, 2)}. "
        "Restore the config.json that was saved with them."
    )


def gist(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
