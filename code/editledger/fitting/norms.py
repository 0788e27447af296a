"""The gain of the norm that, in some families, stands between a writer and the residual stream."""

from contextlib import suppress

import torch
from torch import Tensor

from editledger.errors import BadInput
from editledger.fitting.algebra import unit
from editledger.fitting.study import Study, Writer

_INNER_NORMS = {"mlp": "post_feedforward_layernorm_1", "experts": "post_feedforward_layernorm_2"}
"""Gemma 4 norms its MLP and its experts apart, before it norms their sum."""
_LARGE = 100.0
"""An input beside which a norm's epsilon is nothing."""


def gain_after(study: Study, writer: Writer) -> Tensor | None:
    """The g for which the stream receives a multiple of g * Wx. None where no norm follows the writer."""
    paths = [f"{study.block(writer.layer)}.{_INNER_NORMS.get(writer.kind)}"]
    with suppress(BadInput):  # only where no module, and so no norm, holds the MLP's whole write
        paths.append(study.checkpoint.architecture.site(writer.layer, "attn" if writer.kind == "attn" else "mlp"))
    norms = [path for path in paths if path in study.engine.modules and "norm" in path.rpartition(".")[2]]
    width = study.checkpoint.matrix(writer.path).shape[0]
    return torch.stack([_gain(study, path, width) for path in norms]).prod(0) if norms else None


def _gain(study: Study, path: str, width: int) -> Tensor:
    """Families store it as g or as g - 1, so it is read from what the module does."""
    module = study.engine.modules[path]
    device = next(module.parameters(), torch.empty(0, device=study.engine.device)).device
    inputs = torch.stack([torch.ones(width), torch.linspace(-1, 2, width)])
    with torch.no_grad():
        gain, other = module((_LARGE * inputs).to(device, study.engine.dtype)).double().cpu()
    if unit(gain * inputs[1]) @ unit(other) < 0.999:
        raise BadInput(f"{path} follows a writer and is no RMS norm, so a direction cannot be carried through it.")
    return torch.as_tensor(gain)
