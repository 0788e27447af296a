"""How much main memory this process may take, and keeping it at hand while a model runs."""

import ctypes
import gc
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_GLIBC_LARGEST = 1 << 25
_OURS, _REUSING = threading.Event(), threading.Event()


def available() -> int:
    """In bytes. Past a container's or a batch job's limit, a process is killed with no error to catch."""
    import psutil  # the command line imports this file, and must start quickly

    own = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(limit - own for limit in _limits())]))


def _limits() -> Iterator[int]:
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # most groups have no such file, or say "max"
                name = "memory.limit_in_bytes" if controller else "memory.max"
                yield int((_GROUPS / controller / group / name).read_text())


def own_process() -> None:
    """Say that this process is editledger's, so that its allocator and collector may be tuned for good."""
    # Searching torch's million lasting objects for cycles takes a fifth of a second each time.
    gc.set_threshold(100_000)
    _OURS.set()


@contextmanager
def reusing_buffers() -> Iterator[None]:
    """glibc hands freed activations back to the system, and paging them in again can be a quarter of a run.

    They are handed back when the outermost of these blocks ends.
    """
    if _REUSING.is_set() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    _REUSING.set()
    if _OURS.is_set():
        _keep_below(libc, _GLIBC_LARGEST)  # before 2.35, glibc takes no more
        _keep_below(libc, 1 << 29)
    else:  # by its own rule, glibc keeps buffers up to the size of the largest that it has seen freed
        bytes(_GLIBC_LARGEST - (1 << 16))
    try:
        yield
    finally:
        _REUSING.clear()
        if _OURS.is_set():
            _keep_below(libc, _GLIBC_LARGEST)
        libc.malloc_trim(0)


def _keep_below(libc: ctypes.CDLL, size: int) -> None:
    if libc.mallopt(_MMAP_THRESHOLD, size):
        libc.mallopt(_TRIM_THRESHOLD, 4 * size - 1)  # for the largest size, the most that a C int holds
