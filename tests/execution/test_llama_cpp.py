from contextlib import closing
from pathlib import Path

import numpy as np
import peft
import pytest

import llama_cpp
import tiny
from editledger import BadInput
from editledger.execution.http_client import HttpClient
from editledger.execution.liveness import PROBE
from editledger.execution.llama_cpp import LlamaCpp
from editledger.schema.server import Server
from lab import SCREEN
from recorded import events, everything, outcomes

LOCAL = SCREEN | {"controls": 1, "shard_size": 12}
SERVED = LOCAL | {"server": {"kind": "llama.cpp"}}


def serving(lab, tmp_path, *entries):
    file = llama_cpp.write_base(Path(lab.model), tmp_path / "base.gguf")
    return llama_cpp.started(lab.server_command(entries, gguf=file, port=llama_cpp.free_port()), tmp_path / "log")


@llama_cpp.needed
def test_a_real_server_runs_a_batch_to_the_local_verdicts(lab, tmp_path, monkeypatch):
    for variable in "LLAMA_API_KEY", "EDITLEDGER_API_KEY":
        monkeypatch.setenv(variable, "hush-1234")
    lab.freeze(
        [lab.edit("x", stage=[SERVED]), lab.edit("y", "keyed-write", stage=[SERVED]), lab.edit("local", stage=[LOCAL])]
    )
    with serving(lab, tmp_path, "x", "y") as address:
        served, _ = lab.run(["x", "y"], server=address)
    assert served.verdict == lab.run("local")[0].verdict and lab.verify().ok
    assert outcomes(lab, "x") == outcomes(lab, "local")
    assert not any(private in everything(lab) for private in ("hush-1234", "127.0.0.1", str(tmp_path)))
    arms = events(lab, "x", "probe")[-1]["data"]["arms"]
    assert arms["reference2"]["shift"] < 1e-4 < 0.01 < arms["edit"]["shift"]


@llama_cpp.needed
def test_the_edits_effect_on_a_warm_server_is_the_one_in_peft(lab, tmp_path):
    lab.freeze(lab.edit("x", stage=[SERVED]))
    tokens = [2, *tiny.tokenizer().encode(PROBE)]
    positions = range(1, len(tokens))
    model = peft.PeftModel.from_pretrained(tiny.plain(Path(lab.model)), lab.root / "edits/x")
    edited = tiny.plain_log_probs(model, tokens)
    with model.disable_adapter():
        expected = (edited - tiny.plain_log_probs(model, tokens))[range(len(tokens) - 1), tokens[1:]].numpy()

    with serving(lab, tmp_path, "x") as address, closing(HttpClient(address, Server(kind="llama.cpp"))) as client:
        listed = [Path(own["path"]) for own in client.send("/lora-adapters").json()]
        edit = listed[0].with_name(f"edit-{lab.export('x', tmp_path / 'x.gguf', format='gguf').sha256[:16]}.gguf")
        (api := LlamaCpp(client)).attach(listed)
        reference, served = (np.array(api.log_probs(path, tokens, positions)) for path in (listed[0], edit))
    assert np.abs(expected).max() > 0.05
    np.testing.assert_allclose(served - reference, expected, atol=1e-4)


@llama_cpp.needed
def test_a_server_started_for_another_entry_is_refused(lab, tmp_path):
    lab.freeze([lab.edit("x", stage=[SERVED]), lab.edit("y", edit={"size": 0.03}, stage=[SERVED])])
    with serving(lab, tmp_path, "x") as address, pytest.raises(BadInput, match="started without edit-"):
        lab.run("y", server=address)


def test_what_llama_cpp_cannot_do_is_refused_at_the_freeze(lab):
    lab.write("choices.jsonl", [{"good": "the rain", "bad": "rain the"}])
    with pytest.raises(BadInput, match="choice tasks"):
        lab.freeze(lab.edit("x", stage=[SERVED | {"tasks": "materials/choices.jsonl"}]))
    with pytest.raises(BadInput, match="extra_body"):
        lab.freeze(lab.edit("y", stage=[SERVED | {"harness": {"command": ["agent", "{model}"]}}]))


@llama_cpp.needed
def test_a_restart_that_moves_the_adapters_is_noticed(lab, tmp_path):
    lab.freeze(lab.edit("x", stage=[SERVED]))
    file = llama_cpp.write_base(Path(lab.model), tmp_path / "base.gguf")
    command = lab.server_command("x", gguf=file, port=(port := llama_cpp.free_port()))
    adapters, kept = command[at := command.index("--lora") + 1].split(","), []
    with closing(HttpClient(f"http://127.0.0.1:{port}", Server(kind="llama.cpp"))) as client:
        api = LlamaCpp(client)
        for order in adapters, adapters[::-1]:
            command[at] = ",".join(order)
            with llama_cpp.started(command, tmp_path / "log"):
                kept.append(api.attach([Path(adapter) for adapter in adapters]))
    assert kept == [True, False]
