"""From an entry's recipe to the function that fits it."""

import math
from collections.abc import Callable

from editledger.adapters.directions import Direction
from editledger.errors import BadInput
from editledger.formats.functions import load_function
from editledger.recipes import contrast, keyed_write, writer_subspace
from editledger.recipes.study import Fit, Study
from editledger.schema.recipes import Contrast, Custom, KeyedWrite, WriterSubspace


def fit_recipe(study: Study, source: Callable[[str], bytes]) -> Fit:
    """`source` gives the hashed bytes of an author's function."""
    match edit := study.edit:
        case WriterSubspace():
            fit = writer_subspace.fit(study, edit)
        case KeyedWrite():
            fit = keyed_write.fit(study, edit)
        case Contrast():
            fit = contrast.fit(study, edit)
        case Custom():
            fit = load_function(edit.function, source(edit.function))(study)
    if not (isinstance(fit, Fit) and fit.directions and all(isinstance(d, Direction) for d in fit.directions.values())):
        raise BadInput("A recipe returns Fit({writer.path: rescale(...) or write(...)}), with at least one writer.")
    for path, direction in fit.directions.items():
        direction.validate(path, study.checkpoint.matrix(path).shape)
    figures = {str(name): float(value) for name, value in fit.diagnostics.items()}
    return Fit(fit.directions, {name: value for name, value in figures.items() if math.isfinite(value)})
