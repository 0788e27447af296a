"""The directions to which a patch is limited."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from editledger.errors import BadInput


def read_basis(path: Path, name: str, width: int) -> Tensor:
    """Orthonormal rows that span the file's one vector or matrix."""
    try:
        tensors = list(load_file(path).values())
    except SafetensorError as error:
        raise BadInput(f"{name} is not a safetensors file ({error}). Save the directions as one.") from None
    shapes = [list(tensor.shape) for tensor in tensors]
    if len(shapes) != 1 or len(shapes[0]) not in (1, 2) or shapes[0][-1] != width:
        raise BadInput(
            f"{name} holds tensors of the shapes {shapes[:5]}. "
            f"Save one, of the shape [{width}] or [directions, {width}], since that is the residual stream's width."
        )
    directions = tensors[0].double().reshape(-1, width)
    if not (directions.isfinite().all() and directions.any()):
        raise BadInput(f"The directions in {name} are zero or not finite. Save others.")
    _, strengths, rows = torch.linalg.svd(torch.nn.functional.normalize(directions), full_matrices=False)
    basis: Tensor = rows[strengths > 1e-5 * strengths[0]]  # a direction that the others span adds nothing
    return basis.float()
