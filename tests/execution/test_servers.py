"""The table of servers, and the commands that start them."""

import itertools
from typing import get_args

import numpy as np
import pytest

from editledger.adapters.factors import Factors, zeros_like
from editledger.errors import BadInput
from editledger.execution.adapter_cache import AdapterCache
from editledger.execution.servers import SERVERS, start_command
from editledger.models.checkpoint import Checkpoint
from editledger.schema.base import Base
from editledger.schema.server import Server


def command(checkpoint, kind="vllm", paths=(), rank=9, base=None, **options):
    shapes = {path: checkpoint.matrix(path).shape for path in paths or [checkpoint.architecture.writer(1, "mlp")]}
    edit = {path: Factors(np.ones((rank, width)), np.ones((out, rank))) for path, (out, width) in shapes.items()}
    cache = AdapterCache(checkpoint, "tiny", {}, {"reference": zeros_like(edit), "edit": edit})
    return start_command(Server(kind=kind), Base(model="tiny", **base or {}), [cache], **{"gguf": None} | options)


def test_every_kind_that_an_entry_may_name_has_its_own_row():
    assert set(get_args(Server.model_fields["kind"].annotation)) == set(SERVERS)


def test_vllm_is_started_with_room_for_every_arm(base):
    options = dict(itertools.pairwise(command(Checkpoint(base("llama")))))
    assert (options["serve"], options["--max-loras"], options["--max-lora-rank"]) == (str(base("llama")), "2", "16")
    with pytest.raises(BadInput, match="no adapters for"):
        command(Checkpoint(base("gpt2")))


def test_llama_cpp_is_started_with_every_arm_and_the_edits_amplified_copy(base, tmp_path):
    with pytest.raises(BadInput, match="--gguf"):
        command(Checkpoint(base("llama")), "llama.cpp")
    (tmp_path / "base.gguf").touch()
    options = dict(itertools.pairwise(command(Checkpoint(base("llama")), "llama.cpp", gguf=tmp_path / "base.gguf")))
    names = [path.rpartition("/")[2].rpartition("-")[0] for path in options["--lora"].split(",")]
    assert names == ["reference", "edit", "edit-x16"]
