"""The figures as Markdown, with the hardware that gave them."""

import platform
import re
import shlex
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmark.child import Json

_COLUMNS = ("Work", "Side", "Seconds", "Load", "Peak GB", "Ratio", "Target", "Agreement")
_KEY = (
    "A peer's ratio is its time over editledger's; the bold one is against the fastest peer. Load (imports, model and "
    "adapters) is not part of the seconds, except in the build. Peak is each process's own resident memory."
)


def hardware() -> Json:
    import torch

    info = Path("/proc/cpuinfo")
    named = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return {
        "processor": named[0] if named else platform.machine(),
        "cores": psutil.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory": f"{psutil.virtual_memory().total / 1e9:.0f} GB",
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "transformers", "peft", "bitsandbytes")},
    }


def markdown(found: Json) -> str:
    lines = [_COLUMNS, ["---"] * len(_COLUMNS), *(line for row in found["rows"] for line in _lines(row))]
    table = "\n".join(f"| {' | '.join([*line, *[''] * (len(_COLUMNS) - len(line))])} |" for line in lines)
    machine = ", ".join(f"{name}: {value}" for name, value in found["hardware"].items())
    return "\n\n".join([f"`{shlex.join(found['command'])}`", table, _KEY, machine])


def _lines(row: Json) -> Iterator[list[str]]:
    if "unmeasured" in row:
        yield [row["title"], f"unmeasured: {row['unmeasured']}"]
        return
    ratio, limit = row["ratio"], row["memory_target"]
    targets = [f"{row['target']:g}x" + (_met(ratio >= row["target"]) if ratio else "")]
    targets += [f"under {limit / 1e9:g} GB" + _met(row["ours"]["peak_bytes"] < limit)] if limit else []
    agreement = {True: "agree", False: "**DISAGREE**", None: "not checked"}[row["agree"]]
    yield [row["title"], *_figures(row["ours"]), f"**{ratio:.2f}x**" if ratio else "", "; ".join(targets), agreement]
    for side in row["beside"]:
        yield ["", *_figures(side)]
    for peer in row["peers"]:
        checks = (
            f"{c['what']} {c['value']:.2g} {'<=' if c['passed'] else 'NOT <='} {c['limit']:g}" for c in peer["checks"]
        )
        own = f"{peer['target']:g}x{_met(peer['ratio'] >= peer['target'])}" if peer["target"] else ""
        yield ["", *_figures(peer), f"{peer['ratio']:.2f}x", own, "; ".join(checks)]


def _met(met: bool) -> str:
    return ", met" if met else ", missed"


def _figures(side: Json) -> list[str]:
    seconds, load, on_gpu = side["seconds"], side["load_seconds"], side["gpu_peak_bytes"]
    return [
        side["name"],
        f"{seconds:.2f}" if seconds >= 1 else f"{1000 * seconds:.1f} ms",
        "" if load is None else f"{load:.1f}",
        f"{side['peak_bytes'] / 1e9:.2f}" + (f" (GPU {on_gpu / 1e9:.1f})" if on_gpu else ""),
    ]
