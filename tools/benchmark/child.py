"""One side in its own process, in either environment: python -m benchmark.child MODULE:FUNCTION JOB OUT"""

import json
import pickle
import re
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

Json = dict[str, Any]
T = TypeVar("T")


class Clock:
    def __init__(self) -> None:
        self._began = perf_counter()
        self.load: float | None = None
        self.seconds: float | None = None

    def loaded(self) -> None:
        """Imports, model and adapters are in memory."""
        self.load = perf_counter() - self._began

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = perf_counter()
        yield
        self.seconds = perf_counter() - began

    def per_step(self, generate: Callable[[int], T], steps: int) -> T:
        """Time one decoding step. The first new token comes from the prefill, so a run of one token is taken off."""
        generate(3)
        began = perf_counter()
        generate(1)
        middle = perf_counter()
        replies = generate(1 + steps)
        self.seconds = (perf_counter() - middle - (middle - began)) / steps
        return replies


def _peak_bytes() -> int:
    # On Linux, getrusage also counts what the parent held when it started this process.
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(target: str, job: str, out: str) -> None:
    inputs, clock = json.loads(Path(job).read_bytes()), Clock()
    module, function = target.split(":")
    memory, ours = import_module("editledger.models.memory"), module.startswith("ours")
    memory.own_process()  # as the command line does
    with nullcontext() if ours or inputs["stock"] else memory.reusing_buffers():
        result = getattr(import_module(f"benchmark.{module}"), function)(inputs, clock)
    torch = sys.modules.get("torch")
    on_gpu = torch.cuda.max_memory_allocated() if torch and torch.cuda.is_initialized() else None
    Path(out).write_bytes(pickle.dumps((clock.seconds, clock.load, _peak_bytes(), on_gpu, result)))


if __name__ == "__main__":
    main(*sys.argv[1:])
