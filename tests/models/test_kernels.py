"""What makes the engine quick on a CPU, and that it changes no result."""

import platform
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from editledger.engine.score import log_probs
from editledger.engine.start import start_engine
from editledger.engine.updates import Updates
from editledger.models import kernels, memory
from editledger.models.checkpoint import Checkpoint
from editledger.models.nf4 import converted

TOKENS = [2, 40, 41, 300, 17, 99, 250, 8, 120, 33]


@given(st.lists(st.floats(-1e30, 1e30).map(np.float32), min_size=1))
def test_gelu_is_the_tanh_form_within_rounding(values):
    x = torch.cat([torch.tensor(values), torch.linspace(-12, 12, 97)])
    expected = torch.nn.functional.gelu(x.double(), approximate="tanh")
    torch.testing.assert_close(kernels._gelu(x).double(), expected, atol=2e-7, rtol=3e-7)


@pytest.mark.parametrize("family", ["gpt2", "gemma4"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nf4_scores_the_same_bits_whether_or_not_memory_holds_its_matrices_whole(base, monkeypatch, family, dtype):
    if not kernels._onednn_serves(getattr(torch, dtype)):
        pytest.skip("this processor leaves NF4 to bitsandbytes")
    checkpoint, scores, unpacked = converted(Checkpoint(base(family))), [], []
    for free in (0, 600_000, 1 << 32):
        monkeypatch.setattr(kernels, "available", lambda free=free: free)
        engine = start_engine(checkpoint, dtype, "cpu")
        assert not engine.plain
        forwards = [engine.modules[path].forward for path in checkpoint.block_weights]
        unpacked.append(sum(isinstance(forward, kernels._PackedLinear) for forward in forwards))
        scores += engine.within_memory(lambda e=engine: log_probs(e, Updates(e, [{}]), [(TOKENS, 1)]))
    assert 0 == unpacked[0] < unpacked[1] < unpacked[2] == len(checkpoint.block_weights)
    assert scores[0].tobytes() == scores[1].tobytes() == scores[2].tobytes()
    stock = tiny.plain_log_probs(tiny.plain(checkpoint.folder), TOKENS)[range(9), TOKENS[1:]]
    np.testing.assert_allclose(scores[0][0], stock, atol=1e-4 if dtype == "float32" else 0.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_has_the_same_bits_whether_or_not_memory_holds_the_transposed_weight(monkeypatch, dtype):
    if not kernels._onednn_serves(dtype):
        pytest.skip("this processor keeps torch's own layers")
    torch.manual_seed(0)
    weight, pull, gradients = torch.randn(200, 96, dtype=dtype), torch.randn(37, 200, dtype=dtype), []
    for free in (0, 1 << 32):
        monkeypatch.setattr(kernels, "available", lambda free=free: free)
        layer = torch.nn.Linear(96, 200, dtype=dtype).requires_grad_(False)
        layer.weight.copy_(weight)
        kernels.tune_linears([layer], dtype, release=True)
        for _ in range(2):
            x = torch.ones(37, 96, dtype=dtype, requires_grad=True)
            gradients += torch.autograd.grad(layer(x), x, pull)
        assert (layer.forward._held is not None) == bool(free)
    assert all(torch.equal(own, gradients[0]) for own in gradients)
    torch.testing.assert_close(gradients[0], (pull.double() @ weight.double()).to(dtype), atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize(
    ("membership", "limited"),
    [
        ("0::/jobs/7/step\n", "jobs/7/memory.max"),
        ("0::/\n", "memory.max"),
        ("5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_containers_or_a_jobs_limit_bounds_the_available_memory(tmp_path, monkeypatch, membership, limited):
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "self")
    (tmp_path / "self").write_text(membership)
    (limit := tmp_path / limited).parent.mkdir(parents=True, exist_ok=True)
    limit.write_text("max\n")
    assert memory.available() == pytest.approx(psutil.virtual_memory().available, rel=0.5)
    limit.write_text(f"{psutil.Process().memory_info().rss + 50_000_000}\n")
    assert memory.available() == pytest.approx(50_000_000, rel=0.1)
    limit.write_text("1000\n")
    assert memory.available() == 0


KEPT = """
import psutil
from editledger.models.memory import own_process, reusing_buffers
own_process()
resident = lambda: psutil.Process().memory_info().rss
before = resident()
with reusing_buffers():
    len(b"x" * 100_000_000)
    print(resident() - before)
print(resident() - before)
"""


@pytest.mark.skipif(platform.libc_ver() < ("glibc", "2.35"), reason="needs a recent glibc")
def test_freed_buffers_are_kept_while_a_model_runs_and_handed_back_after():
    during, after = map(int, subprocess.check_output([sys.executable, "-c", KEPT]).split())
    assert during > 90_000_000 > 10_000_000 > after


UNTOUCHED = """
import ctypes, logging, sys
from pathlib import Path
from huggingface_hub.utils import are_progress_bars_disabled
from transformers.utils import logging as bars

asked, library = [], ctypes.CDLL

class Watched(library):
    def __getattr__(self, name):
        asked.append(name)
        return super().__getattr__(name)

ctypes.CDLL = Watched
from editledger.engine.start import start_engine
from editledger.models.checkpoint import Checkpoint

def settings():
    hook = bars.set_tqdm_hook(None)
    level = logging.getLogger("bitsandbytes.backends.cpu.ops").level
    return bars.is_progress_bar_enabled(), are_progress_bars_disabled(), hook, bars.get_verbosity(), level

before = settings()
start_engine(Checkpoint(Path(sys.argv[1])), "float32", "cpu").within_memory(lambda: None)
assert settings() == before and "mallopt" not in asked
"""


def test_a_library_call_leaves_the_allocator_the_progress_bars_and_the_loggers_as_they_were(base):
    folder = converted(Checkpoint(base("llama"))).folder
    done = subprocess.run([sys.executable, "-c", UNTOUCHED, folder], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("name", ["_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported"])
def test_the_loss_of_a_private_operator_costs_only_speed(base, monkeypatch, name):
    def gone(*_):
        raise AttributeError(name)

    monkeypatch.setattr(torch.ops.mkldnn, name, gone, raising=False)
    dtype = "bfloat16" if "bf16" in name else "float32"
    engine = start_engine(Checkpoint(base("llama")), dtype, "cpu")
    assert not engine.plain and "forward" not in vars(engine.modules["lm_head"])
    [scores] = engine.within_memory(lambda: log_probs(engine, Updates(engine, [{}]), [(TOKENS, 1)]))
    stock = tiny.plain_log_probs(tiny.plain(base("llama")), TOKENS)[range(9), TOKENS[1:]]
    np.testing.assert_allclose(scores[0], stock, atol=1e-4 if dtype == "float32" else 0.3)
