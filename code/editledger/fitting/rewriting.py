"""Writing keys and values into MLP matrices, by ROME, MEMIT or AlphaEdit.

All three give dW = Rᵀ (K M Kᵀ + c I)⁻¹ K M, for a row of R and of K for each fact. They differ in the metric M, in c,
and in whether facts or layers are taken one at a time.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from editledger.adapters.factors import Adapter, Factors, stack
from editledger.errors import BadInput
from editledger.fitting.algebra import as_array
from editledger.fitting.associations import Statement, ValueSearch, keys_of, states_of
from editledger.fitting.study import Study
from editledger.models.stored import to_bfloat16

Metric = Callable[[Tensor], Tensor]
"""From K to K M."""


def whitening(moments: Tensor, ridge: float) -> Metric:
    """M is the inverse of the second moments. `ridge` is a share of their mean eigenvalue."""
    regular = moments.to(torch.float64, copy=True)
    regular.diagonal().add_(ridge * regular.diagonal().mean())
    factor, failed = torch.linalg.cholesky_ex(regular)
    if failed:
        raise BadInput("The second moments are singular. Raise `ridge`, or give more text.")
    return lambda keys: torch.cholesky_solve(keys.T, factor).T


def null_space(moments: Tensor, threshold: float) -> Metric:
    """M projects on the directions in which ordinary text has a second moment below the threshold."""
    values, vectors = torch.linalg.eigh(moments.double())
    unused = vectors[:, values < threshold]
    if not unused.shape[1]:
        raise BadInput(f"No eigenvalue of the second moments is below `null_threshold`: the least is {values[0]:.2g}.")
    return lambda keys: keys @ unused @ unused.T


def all_at_once(
    study: Study, statements: Sequence[Statement], search: ValueSearch, metrics: Mapping[str, Metric], penalty: float
) -> Adapter:
    """MEMIT and AlphaEdit. Each layer in turn takes an equal share of what the states still lack."""
    goals = states_of(study, statements, search.site) + search.values(study, statements)
    update: Adapter = {}
    for done, (path, metric) in enumerate(metrics.items()):
        edited = study.under(update)
        lacking = goals - states_of(edited, statements, search.site)
        keys = keys_of(edited, statements, path)
        weighed = metric(keys)
        overlaps = weighed @ keys.T + penalty * torch.eye(len(keys), dtype=keys.dtype)
        update[path] = _factors(torch.linalg.solve(overlaps, weighed), lacking / (len(metrics) - done))
    return update


def one_by_one(study: Study, statements: Sequence[Statement], search: ValueSearch, metric: Metric) -> Adapter:
    """ROME. Each fact is a rank-one change to the model that the earlier ones left."""
    update: Adapter = {}
    for statement in statements:
        edited = study.under(update)
        weighed = metric(keys_of(edited, [statement], search.site))
        fired = weighed @ states_of(edited, [statement], search.site, "input").T
        update = stack([update, {search.site: _factors(weighed / fired, search.values(edited, [statement]))}])
    return update


def _factors(keys: Tensor, values: Tensor) -> Factors:
    """Rounded now, so that later layers and facts make up for what is lost."""
    return Factors(to_bfloat16(as_array(keys)), np.ascontiguousarray(to_bfloat16(as_array(values)).T))
