"""The decompositions that recipes share. They run in the fit, in float64, and never in the build."""

import numpy as np
import torch
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh
from threadpoolctl import ThreadpoolController
from torch import Tensor

from editledger.adapters.directions import Direction
from editledger.errors import BadInput
from editledger.models.stored import Array

_THREADS = ThreadpoolController()
_WIDTH_FOR_EACH = 12
"""With fewer dimensions for each direction that is wanted, a whole decomposition is as quick."""


def unit(rows: Tensor) -> Tensor:
    return torch.nn.functional.normalize(rows.double(), dim=-1)


def outside(rows: Tensor, basis: Tensor) -> Tensor:
    """What is left of the rows beside an orthonormal basis."""
    return rows - rows @ basis.T @ basis


def orthonormal(rows: Tensor) -> Tensor:
    """A basis of the rows' span."""
    _, values, basis = torch.linalg.svd(rows.double(), full_matrices=False)
    spanning: Tensor = basis[values > 1e-8 * values[:1]]
    return spanning


def top_directions(rows: Tensor, count: int, what: str = "the rows") -> tuple[Tensor, Tensor]:
    """The leading right singular vectors, and their squared singular values."""
    rows = rows.double()
    wide = rows.shape[0] < rows.shape[1]
    vectors, values = leading(rows @ rows.T if wide else rows.T @ rows, count, what)
    return unit(vectors @ rows if wide else vectors), values


def leading(gram: Tensor, count: int, what: str) -> tuple[Tensor, Tensor]:
    """The eigenvectors with the largest eigenvalues, as rows, and those values."""
    values, vectors = _lanczos(gram, count) or torch.linalg.eigh(gram)
    values, vectors = values.flip(0)[:count], vectors.T.flip(0)[:count]
    if (found := int((values > 1e-12 * values[:1]).sum())) < count:
        raise BadInput(
            f"{count} directions were asked of {what}, which span only {found}. Ask for fewer, or give more data."
        )
    return vectors, values


def _lanczos(gram: Tensor, count: int) -> tuple[Tensor, Tensor] | None:
    """Only the largest eigenpairs, rising. None if they are not few, or cannot be proved to be the largest."""
    size = len(gram)
    if size < _WIDTH_FOR_EACH * max(count, 8) or count < 1 or not gram.is_cpu or gram.requires_grad:
        return None
    start = np.random.default_rng(0).standard_normal(size)
    # torch takes the products. scipy's own threads would spin on, and contend with it for the cores.
    operator = LinearOperator(gram.shape, lambda x: (gram @ torch.from_numpy(x)).numpy(), dtype=gram.numpy().dtype)
    try:
        with _THREADS.limit(limits=1, user_api="blas"):
            found = eigsh(operator, count, which="LA", v0=start, maxiter=50)
    except ArpackError:
        return None
    values, vectors = map(torch.from_numpy, found)
    # The iteration can miss a repeat of an eigenvalue. This is positive definite only if all others are smaller.
    gap = torch.addmm(gram, vectors * values, vectors.T, beta=-1)
    gap.diagonal().add_(values[0] * (1 - 1e-9))
    return None if torch.linalg.cholesky_ex(gap).info else (values, vectors)


def ridge(x: Tensor, y: Tensor, penalty: float) -> Tensor:
    """The weights that predict y from the rows of x. `penalty` is in units of a row's median squared norm."""
    penalty *= float(x.square().sum(1).median())
    if x.shape[0] < x.shape[1]:  # solve the smaller of the two equivalent systems
        return x.T @ solve_with_ridge(x @ x.T, y, penalty)
    return solve_with_ridge(x.T @ x, x.T @ y, penalty)


def solve_with_ridge(gram: Tensor, target: Tensor, penalty: float) -> Tensor:
    """The penalty is added to `gram` in place."""
    gram.diagonal().add_(penalty)
    return torch.cholesky_solve(target[:, None], torch.linalg.cholesky(gram))[:, 0]


def rescale(
    basis: Tensor, weights: Tensor | float = 1.0, *, guard: Tensor | None = None, share: float | None = None
) -> Direction:
    """dW = basis' diag(weights) basis W, for orthonormal rows. With `share`, |dW| is made share * |W|."""
    basis = torch.atleast_2d(basis)
    each = torch.as_tensor(weights).expand(len(basis))
    return Direction(as_array(basis), as_array(each), None, None if guard is None else as_array(guard), share)


def write(vectors: Tensor, keys: Tensor, *, guard: Tensor | None = None, share: float | None = None) -> Direction:
    """dW = vectors' keys: each vector is written as strongly as its key fires."""
    basis, mixing = torch.linalg.qr(torch.atleast_2d(vectors).double().T)
    mixed = mixing @ torch.atleast_2d(keys).double()
    guarded = None if guard is None else as_array(guard)
    return Direction(as_array(basis.T), as_array(mixed.norm(dim=1)), as_array(unit(mixed)), guarded, share)


def as_array(values: Tensor) -> Array:
    return values.detach().float().cpu().contiguous().numpy()
