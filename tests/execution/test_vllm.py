import itertools
import re
import shlex
from pathlib import Path

import confirmations
import pytest
import torch

import tiny
from editledger import BadInput, InvalidRun, Unfinished
from editledger.execution import fingerprint, http_client
from editledger.models.checkpoint import Checkpoint
from fake_vllm import FakeVllm
from lab import SCREEN, WORDS, Lab, questions
from recorded import events, everything, outcomes
from references import chat

SMALL = SCREEN | {"tasks": "materials/few.jsonl", "controls": 1, "max_tokens": 3, "shard_size": 2}
KEY = "hush-1234"


@pytest.fixture
def server(lab, monkeypatch):
    monkeypatch.setattr(http_client, "FIRST_PAUSE", 0.001)
    monkeypatch.setenv("EDITLEDGER_API_KEY", KEY)
    monkeypatch.delenv("EDITLEDGER_SERVER", raising=False)
    lab.write("few.jsonl", questions("s", 4))
    with FakeVllm(lab.model) as fake:
        fake.key = KEY
        yield fake


def served(lab, name="x", size=0.1, stage=None, base=None, **settings):
    stages = [SMALL | (stage or {}) | {"server": {"kind": "vllm"} | settings}]
    lab.freeze(lab.edit(name, edit={"size": size}, stage=stages, base=base))
    return name


def local_outcomes(lab, size=0.1, **stage):
    lab.freeze(lab.edit("local", edit={"size": size}, stage=[SMALL | stage]))
    lab.run("local")
    return outcomes(lab, "local")


def in_tasks(faults):
    """These faults, in turn, for the requests that are not probes."""
    faults = iter(faults)
    return lambda body: None if "prompt_logprobs" in body else next(faults, None)


def test_a_served_stage_ends_in_the_record_of_a_local_one(lab, server):
    [view] = lab.run(served(lab), server=f"{server.address}/v1")
    rows = outcomes(lab, "x")
    assert rows == local_outcomes(lab)
    replies = {arm: [row["reply"] for row in rows if row["arm"] == arm] for arm in ("edit", "reference")}
    assert replies["edit"] != replies["reference"]
    assert view.verdict == lab.show("local").verdict and lab.verify().ok
    assert events(lab, "x", "start")[0]["data"]["source"] == "vllm"
    assert [event["data"]["when"] for event in events(lab, "x", "probe")] == ["before", "after"]
    assert events(lab, "x", "shard")[0]["data"]["environment"]["served_base"].startswith("scores a fixed text")
    assert not any(private in everything(lab) for private in (KEY, "127.0.0.1", lab.model))


def test_served_choices_score_as_local_ones_do(lab, server):
    lab.write("pairs2.jsonl", [{"good": f"the {word} fell", "bad": f"fell {word} the"} for word in WORDS[:3]])
    lab.run(served(lab, stage={"tasks": "materials/pairs2.jsonl"}), server=server.address)
    for ours, local in zip(outcomes(lab, "x"), local_outcomes(lab, tasks="materials/pairs2.jsonl"), strict=True):
        assert ours["log_probs"] == pytest.approx(local["log_probs"], abs=1e-3)


@pytest.mark.parametrize("ignored", ["", "control1", r"edit-[0-9a-f]+$"], ids=["all", "control", "not its loud copy"])
def test_a_server_that_ignores_an_adapter_makes_the_run_invalid(lab, server, ignored):
    server.ignores = lambda name: re.match(ignored, name)
    with pytest.raises(InvalidRun, match="does not apply"):
        lab.run(served(lab), server=server.address)
    assert lab.show("x").verdict == "invalid" and not outcomes(lab, "x")

    server.ignores = lambda name: False
    assert lab.run("x", server=server.address)[0].verdict != "invalid"


def test_an_adapter_dropped_after_the_first_proof_is_caught(lab, server):
    server.ignores = lambda name: any("seed" in body for body in server.requests[:])
    with pytest.raises(InvalidRun):
        lab.run(served(lab), server=server.address)
    assert len(events(lab, "x", "probe")) == 1 and not outcomes(lab, "x")


def test_every_request_names_its_arm_under_concurrency_and_retries(lab, server):
    server.fault = in_tasks([429, None, 500, None, 503] * 3)
    lab.run(served(lab, concurrency=2, retries=10, stage={"shard_size": 4}), server=server.address)
    assert outcomes(lab, "x") == local_outcomes(lab)
    fingerprints = [body for body in server.requests if body["model"] == lab.model]
    assert len(fingerprints) == 2 and all("prompt_logprobs" in body for body in fingerprints)  # the stage's, the text's
    assert {body["model"] for body in server.requests} == {lab.model, *server.loaded}
    assert sum("seed" in body for body in server.requests) == 4 * 4 + 9
    assert max(server.most_in_flight.values()) <= 2


def test_samples_carry_their_recorded_seeds_and_the_whole_distribution(lab, server):
    lab.run(served(lab, stage={"temperature": 0.7, "samples": 2, "max_tokens": 1}), server=server.address)
    asked = [body for body in server.requests if "seed" in body]
    assert {(body["model"].split("-")[0], body["seed"]) for body in asked} == {
        (row["arm"], row["seed"]) for row in outcomes(lab, "x")
    }
    assert {(body["temperature"], body["top_k"], body["top_p"]) for body in asked} == {(0.7, 0, 1)}


@pytest.mark.parametrize(("fault", "settings"), [("hang", {"timeout": 2, "retries": 20}), ("restart", {})])
def test_a_hang_or_a_restart_changes_no_outcome(lab, server, fault, settings):
    server.fault = in_tasks([None, None, fault])
    lab.run(served(lab, **settings), server=server.address)
    assert outcomes(lab, "x") == local_outcomes(lab)


def test_a_failing_server_leaves_the_stage_unfinished_and_nothing_private_in_the_record(lab, server):
    server.fault = in_tasks(itertools.chain([None] * 8, itertools.repeat(500)))
    with pytest.raises(Unfinished, match="try 3"):
        lab.run(served(lab, retries=2), server=server.address)
    assert lab.show("x").verdict is None and len(outcomes(lab, "x")) == 8
    assert "500" in events(lab, "x", "error")[0]["data"]["message"]
    assert not any(private in everything(lab) for private in (KEY, "127.0.0.1", lab.model))

    server.fault = in_tasks([])
    lab.run("x", server=server.address)
    assert outcomes(lab, "x") == local_outcomes(lab)


def test_a_rebuilt_edit_of_the_same_name_scores_as_it_does_cold(lab, server, tmp_path):
    lab.run(served(lab, size=0.03), server=server.address)
    again = type(lab)(tmp_path / "again", lab.model)
    again.write("few.jsonl", questions("s", 4))
    again.run(served(again, size=0.2), server=server.address)
    assert outcomes(again, "x") == local_outcomes(again, size=0.2) != outcomes(lab, "x")
    for own in lab, again:
        name = f"edit-{own.export('x', own.root / 'exported').sha256[:16]}"
        assert server.loaded[name].endswith(name)


def test_the_probe_records_the_spread_of_an_arm_that_is_not_zero(lab, server):
    server.noise = 0.01
    lab.run(served(lab), server=server.address)
    arms = events(lab, "x", "probe")[0]["data"]["arms"]
    assert arms["reference2"]["noise"] == 0 and 0.01 < arms["edit"]["noise"] <= 0.02 < arms["edit"]["shift"]


def test_an_almost_inert_arm_is_proven_by_its_amplified_copy(lab, server):
    server.noise = 0.02
    lab.run(served(lab, size=0.002), server=server.address)
    control = events(lab, "x", "probe")[0]["data"]["arms"]["control1"]
    assert control["shift"] < 2 * control["noise"] < control["amplified"]["shift"]


def test_noise_alone_proves_nothing(lab, server):
    server.noise = 0.5
    with pytest.raises(InvalidRun):
        lab.run(served(lab, size=1e-5), server=server.address)


def test_nothing_is_contacted_or_begun_without_an_address(lab, server, monkeypatch):
    served(lab)
    for address, why in (None, "--server"), ("127.0.0.1:1", "http://"):
        with pytest.raises(BadInput, match=why):
            lab.run("x", server=address)
    assert not events(lab, "x", "start")
    monkeypatch.setenv("EDITLEDGER_SERVER", server.address)
    monkeypatch.setenv("EDITLEDGER_API_KEY", "wrong")
    with pytest.raises(BadInput, match="EDITLEDGER_API_KEY"):
        lab.run("x")


def test_the_printed_command_makes_room_for_every_arm(lab, server):
    words = shlex.split(lab.command("server", served(lab)).stdout)
    assert words[:5] == ["env", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", "vllm", "serve", lab.model]
    options = dict(itertools.pairwise(words))
    assert (options["--host"], options["--max-loras"], options["--max-lora-rank"]) == ("127.0.0.1", "4", "8")
    assert options["--max-model-len"] == "2048"


def test_the_printed_length_holds_the_longest_task_with_its_reply(lab, server):
    lab.write("few.jsonl", [*questions("s", 3), {"id": "long", "prompt": "rain " * 3000, "answers": ["a"]}])
    options = dict(itertools.pairwise(lab.server_command(served(lab))))
    assert int(options["--max-model-len"]) == len(chat("rain " * 3000)) + 3 + 1


def test_an_nf4_entry_is_refused_on_a_server_that_holds_the_whole_base(lab, server):
    with pytest.raises(InvalidRun, match="another base, or this one at another precision"):
        lab.run(served(lab, base={"quantize": "nf4"}), server=server.address)
    assert not outcomes(lab, "x")


def test_a_server_in_bfloat16_passes_for_the_base_and_a_tuned_copy_does_not(lab, server):
    with FakeVllm(lab.model) as other, torch.no_grad():
        other.model.model.layers[2].mlp.down_proj.weight.mul_(1.5)
        with pytest.raises(InvalidRun, match="another base"):
            lab.run(served(lab), server=other.address)
    own = fingerprint.fingerprint_of(Checkpoint(Path(lab.model)), "float32")
    rounded = tiny.plain_log_probs(tiny.plain(Path(lab.model), torch.bfloat16), own.tokens)
    assert 0 < own.gap(rounded[range(len(own.log_probs)), own.tokens[1:]].tolist()) < own.allowed


def test_a_large_base_that_was_never_loaded_here_is_recorded_as_not_verified(lab, server, monkeypatch, tmp_path):
    served(lab)
    monkeypatch.setenv("EDITLEDGER_CACHE", str(tmp_path / "another machine"))
    monkeypatch.setattr(fingerprint, "_SMALL", 0)
    lab.run("x", server=server.address)
    assert events(lab, "x", "shard")[0]["data"]["environment"]["served_base"].startswith("not verified")


@pytest.mark.parametrize("spare", [1, 0], ids=["the reply is cut", "the prompt is refused"])
def test_a_server_that_is_too_short_is_named_so_and_no_reply_is_shortened(lab, server, spare):
    prompt = "rain " * 200
    lab.write("few.jsonl", [{"id": "long", "prompt": prompt, "answers": ["a"]}])
    server.most_tokens = len(chat(prompt)) + spare
    with pytest.raises(BadInput, match="--max-model-len is too short"):
        lab.run(served(lab), server=server.address)
    assert not outcomes(lab, "x")
    server.most_tokens = 2048
    assert lab.run("x", server=server.address)[0].verdict


def test_guardrails_and_placebos_run_on_the_server_as_they_do_here(lab, server, tmp_path):
    [view] = lab.run(confirmations.due(lab, "x", server={"kind": "vllm"}), server=server.address)
    here = Lab(tmp_path / "here", lab.model)
    wanted = confirmations.require_whole(here.run(confirmations.due(here, "x"))[0])
    assert confirmations.require_whole(view) == pytest.approx(wanted, abs=1e-4)
    shards = [event["data"] for event in events(lab, "x", "shard")]
    assert all("served_base" in shard["environment"] for shard in shards[1:]) and lab.verify().ok
