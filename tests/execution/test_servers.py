"""The table of servers, and the commands that start them."""

import itertools
import shutil
from typing import get_args

import numpy as np
import pytest

from editledger.adapters.factors import Factors, zeros_like
from editledger.errors import BadInput
from editledger.execution.adapter_cache import AdapterCache, for_vllm
from editledger.execution.servers import SERVERS, start_command
from editledger.models.checkpoint import Checkpoint
from editledger.models.nf4 import converted
from editledger.schema.base import Base
from editledger.schema.server import Server
from lab import SHARED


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


def test_vllm_is_told_of_nf4_towers_length_and_cards(base):
    words = command(converted(Checkpoint(base("gemma4"))), longest=9000, cards=2, base={"dtype": "bfloat16"})
    options = dict(itertools.pairwise(words))
    assert (options["--quantization"], options["--max-model-len"]) == ("bitsandbytes", "9001")
    assert options["--pipeline-parallel-size"] == "2" and "--language-model-only" in words
    assert "--enable-auto-tool-choice" not in words and "lm_head" not in words
    options = dict(itertools.pairwise(command(Checkpoint(base("llama")), cards=4)))
    assert (options["--tensor-parallel-size"], options["--max-model-len"]) == ("4", "auto")
    assert "--quantization" not in options


@pytest.mark.parametrize(
    ("family", "template", "parsers"),
    [
        ("llama", None, ("hermes", None)),
        ("gemma4", None, ("gemma4", "gemma4")),
        ("llama", "google-gemma-4-31B-it", ("gemma4", "gemma4")),
        ("llama", "meta-llama-Llama-3.2-3B-Instruct", ("llama3_json", None)),
        ("llama", "Qwen-Qwen3-0.6B", ("hermes", "qwen3")),
        ("llama", "Qwen3.5-4B", ("qwen3_coder", "qwen3")),
    ],
)
def test_a_harness_gets_the_parsers_of_the_bases_own_template(base, tmp_path, family, template, parsers):
    folder = shutil.copytree(base(family), tmp_path / "base")
    if template:
        if not SHARED.exists():
            pytest.skip("needs the public files")
        shutil.copyfile(SHARED / f"chat_templates/{template}.jinja", folder / "chat_template.jinja")
    words = command(Checkpoint(folder), tools=True, base={"template": {"enable_thinking": True}})
    options = dict(itertools.pairwise(words))
    assert (options["--tool-call-parser"], options.get("--reasoning-parser")) == parsers
    assert options["--default-chat-template-kwargs"] == '{"enable_thinking": true}'


def test_an_update_to_a_matrix_that_gives_keys_and_values_reaches_both_of_vllms_copies(base):
    checkpoint, factors = Checkpoint(base("gemma4")), object()
    keys = {f"model.language_model.layers.{layer}.self_attn.k_proj": factors for layer in (0, 1)}
    assert for_vllm(keys, checkpoint) == keys | {"model.language_model.layers.1.self_attn.v_proj": factors}
