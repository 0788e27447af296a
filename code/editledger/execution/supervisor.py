"""Run a command, and end all that it started once it exits or this process's input closes.

The input closes however the parent ends, so not even `kill -9` there leaves a harness running.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_SET_CHILD_SUBREAPER = 36
_GRACE = 10
"""Seconds in which a harness can stop its containers."""


def guard(command: list[str]) -> int:
    if sys.platform == "linux":  # so that a daemon, orphaned on purpose, is still found among the children
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}")
        return 127
    over = threading.Event()

    def watch_input() -> None:
        os.read(0, 1)
        over.set()

    threading.Thread(target=watch_input, daemon=True).start()
    while (status := child.poll()) is None and not over.wait(0.05):
        pass
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in (left := psutil.Process().children(recursive=True)):
            with suppress(psutil.Error):
                stop(process)
        psutil.wait_procs(left, _GRACE)
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
    return 1 if status is None else status


if __name__ == "__main__":
    sys.exit(guard(sys.argv[1:]))
