"""Start sides one after the other, each in a fresh process."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmark.cases import Options, Side, Timing
from benchmark.child import Json

_HERE = Path(__file__).resolve().parent


class Failed(Exception):
    pass


def best_of(side: Side, job: Json, options: Options, scratch: Path) -> tuple[Timing, Any]:
    """The fastest of the repeats, with its result."""
    python = _peers_python(options) if side.own_environment else Path(sys.executable)
    job = job | {"stock": options.stock}
    return min((_once(python, side, job, scratch) for _ in range(options.repeats)), key=lambda run: run[0].seconds)


def _once(python: Path, side: Side, job: Json, scratch: Path) -> tuple[Timing, Any]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    given, out = folder / "job.json", folder / "out.pickle"
    given.write_text(json.dumps(job | side.settings | {"folder": str(folder)}))
    paths = os.pathsep.join(map(str, [_HERE.parent, _HERE.parents[1] / "code"]))  # time this checkout's code
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    began = perf_counter()
    _call(side.name, python, "-m", "benchmark.child", side.target, given, out, env=environment, cwd=folder)
    whole = perf_counter() - began
    seconds, load, peak, on_gpu, result = pickle.loads(out.read_bytes())
    # A side that times no part of itself is timed from process start to exit.
    return Timing(whole if seconds is None else seconds, load, peak, on_gpu), result


def _peers_python(options: Options) -> Path:
    if options.peers:
        return (options.peers / "bin" / "python" if options.peers.is_dir() else options.peers).absolute()
    folder, wanted = _HERE.parents[1] / ".venv-peers", _HERE / "requirements.txt"
    python, installed = folder / "bin" / "python", folder / wanted.name
    if not installed.exists() or installed.read_bytes() != wanted.read_bytes():
        print(f"Installing the peers in {folder}", file=sys.stderr)
        _call("venv", sys.executable, "-m", "venv", folder)
        (folder / ".gitignore").write_text("*\n")
        _call("pip", python, "-m", "pip", "install", "-r", wanted)
        installed.write_bytes(wanted.read_bytes())
    return python


def _call(name: str, *command: str | Path, **settings: Any) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **settings)
    if done.returncode:
        raise Failed(f"{name} ended with status {done.returncode}:\n{done.stdout[-3000:]}")
