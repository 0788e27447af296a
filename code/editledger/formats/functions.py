"""An author's own function. Only `fit`, `sweep`, `pretest`, `freeze` and `run` ever come here."""

import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import PurePosixPath
from types import ModuleType
from typing import Any

from editledger.errors import BadInput, LedgerError

_PREFIX = "editledger_entry_"


def any_loaded() -> bool:
    return any(name.startswith(_PREFIX) for name in list(sys.modules))


def load_function(reference: str, source: bytes) -> Callable[..., Any]:
    """Runs exactly the bytes that were hashed. `reference` is as in `recipe.py:fit`."""
    file, _, name = reference.partition(":")
    module = ModuleType(_PREFIX + PurePosixPath(file).stem)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    with _blamed_on(file):
        exec(compile(source, file, "exec"), vars(module))
    if not callable(function := getattr(module, name, None)):
        raise BadInput(f"{file} has no function named {name}.")

    def call(*arguments: Any) -> Any:
        with _blamed_on(file):
            return function(*arguments)

    # Left to the garbage collector, a judge model would linger, and an open file could lose its last writes.
    weakref.finalize(call, vars(module).clear)
    return call


@contextmanager
def _blamed_on(file: str) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # standard output belongs to --json
            yield
    except LedgerError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        where = f"{file}, line {lines[-1]}" if lines else file
        raise BadInput(f"{where}: {type(error).__name__}: {error}") from error
