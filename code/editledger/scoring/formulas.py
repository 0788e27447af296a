"""Whether two formulas are equal, by math-verify.

It runs in a process of its own, since only ending a process stops arithmetic such as 9^{9^{9^9}} from any thread.
That process is this file, run as a script.
"""

import atexit
import json
import subprocess
import sys
import threading
from functools import lru_cache

SECONDS = 10.0
LONGEST = 1000  # characters


class Unmarked(Exception):
    """A reply could not be marked within the time allowed. It counts as unsolved, through an error."""


class _Worker:
    """The process, started when it is first needed and again after it was ended."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self.stop)

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _started(self) -> "subprocess.Popen[str]":
        if self._process is None:
            # -P keeps this folder's numbers.py from hiding the standard library's.
            command = [sys.executable, "-P", __file__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            assert self._process.stdout
            if not self._process.stdout.readline():
                self.stop()
                raise RuntimeError("math-verify did not start. Standard error says why.")
        return self._process

    def ask(self, answer: str, given: str) -> bool:
        with self._lock:
            process = self._started()
            assert process.stdin and process.stdout
            timer = threading.Timer(SECONDS, process.kill)
            timer.start()
            line = ""
            try:
                print(json.dumps([answer, given]), file=process.stdin, flush=True)
                line = process.stdout.readline()
            finally:
                timer.cancel()
                if not line:
                    self.stop()
            if not line:
                raise Unmarked
            return bool(json.loads(line))


_WORKER = _Worker()


@lru_cache(maxsize=4096)
def same_formula(answer: str, given: str) -> bool:
    """Both are LaTeX, without delimiters."""
    if "".join(answer.split()) == "".join(given.split()):
        return True
    return len(given) <= LONGEST and _WORKER.ask(answer, given)


def _serve() -> None:
    import logging
    import signal

    from math_verify import LatexExtractionConfig, parse, verify  # type: ignore[import-untyped]

    def parsed(formula: str) -> object:
        # The LaTeX grammar only: math-verify's reader of plain expressions goes through eval.
        return parse(rf"\boxed{{{formula}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)

    logging.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    answers, sys.stdout = sys.stdout, sys.stderr
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        answer, given = json.loads(line)
        print(json.dumps(verify(parsed(answer), parsed(given), timeout_seconds=None)), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
