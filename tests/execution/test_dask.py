"""A real scheduler and two real workers, on 127.0.0.1."""

import os
import shutil
import subprocess
import sys
import threading
import time

import confirmations
import dask
import psutil
import pytest
from distributed import Client, LocalCluster
from test_harness import harnessed

import tiny
from editledger import BadInput, CheckFailed, InvalidRun, Unfinished
from editledger.execution import dask_worker as worker
from fake_vllm import FakeVllm
from lab import SCREEN, Lab
from recorded import events, everything, outcomes

STAGE = SCREEN | {"shard_size": 2, "scorer": "scorer.py:score", "temperature": 0.8}
# The scorer runs in mid-shard. Once a trap is set, it springs on one task: it kills its own worker, or waits.
SCORER = """
import os, pathlib, time

def score(task, reply):
    trap = pathlib.Path({trap!r})
    if task.id == "s7" and trap.exists():
        if trap.read_text() == "die":
            trap.unlink()
            os.kill(os.getpid(), 9)
        while trap.exists():
            time.sleep(0.02)
    return len(reply) % 2 == 0
"""
LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    home = tmp_path_factory.mktemp("workers")
    workers = {"threads_per_worker": 1, "memory_limit": 0, "local_directory": home, "env": {"EDITLEDGER_CACHE": home}}
    with LocalCluster(n_workers=2, **workers, **LOOPBACK) as cluster, Client(cluster, set_as_default=False) as client:
        sockets = [
            own for pid in (None, *client.run(os.getpid).values()) for own in psutil.Process(pid).net_connections()
        ]
        assert {own.laddr.ip for own in sockets if own.status == "LISTEN"} == {"127.0.0.1"}
        yield client


@pytest.fixture
def scheduler(client):
    client.wait_for_workers(2)
    return client.scheduler.address


@pytest.fixture
def trap(lab, tmp_path):
    """Two like entries, of which `local` has run in this process."""
    for name in "x", "local":
        lab.edit(name, stage=[STAGE])
        (lab.root / "ledger" / name / "scorer.py").write_text(SCORER.format(trap=str(tmp_path / "trap")))
    lab.freeze(["x", "local"])
    lab.run("local")
    yield tmp_path / "trap"
    (tmp_path / "trap").unlink(missing_ok=True)


def assert_as_one_process(lab):
    shards = [event["data"] for event in events(lab, "x", "shard")]
    assert sorted(shard["shard"] for shard in shards) == list(range(6))
    assert all(shard["probe"]["edit"]["shift"] > 0.01 for shard in shards)
    assert outcomes(lab, "x") == outcomes(lab, "local")
    assert lab.show("x").measures == lab.show("local").measures
    assert lab.verify().ok and "127.0.0.1" not in everything(lab)
    return {shard["environment"]["worker"] for shard in shards}


def test_two_workers_give_the_outcomes_of_one_process(lab, scheduler, trap):
    lab.run("x", scheduler=scheduler)
    assert len(assert_as_one_process(lab)) == 2


def test_a_coordinator_that_is_killed_resumes(lab, scheduler, trap):
    trap.write_text("wait")
    command = [sys.executable, "-m", "editledger", "-C", lab.root, "run", "x", "--scheduler", scheduler]
    with subprocess.Popen(command) as run:
        while not events(lab, "x", "shard") and run.poll() is None:
            time.sleep(0.02)
        run.kill()
    assert 0 < len(events(lab, "x", "shard")) < 6
    trap.unlink()
    lab.run("x", scheduler=scheduler)
    assert_as_one_process(lab)


def test_each_worker_proves_its_own_server(lab, client, scheduler):
    lab.freeze(lab.edit("x", stage=[SCREEN | {"controls": 0, "max_tokens": 2, "server": {"kind": "vllm"}}]))
    with FakeVllm(lab.model) as sound, FakeVllm(lab.model) as deaf:
        deaf.ignores = lambda name: True
        for name, server in zip(client.nthreads(), (sound, deaf), strict=True):
            client.run(lambda own: os.environ.update(EDITLEDGER_SERVER=own), server.address, workers=[name])
        try:
            with pytest.raises(InvalidRun, match="does not apply"):
                lab.run("x", scheduler=scheduler)
            deaf.ignores = lambda name: False
            assert lab.run("x", scheduler=scheduler)[0].verdict != "invalid"
        finally:
            client.run(lambda: os.environ.pop("EDITLEDGER_SERVER"))


def test_a_harness_and_its_script_travel_to_the_workers(lab, client, scheduler, tmp_path):
    client.run(lambda notes: os.environ.update(HARNESS_NOTES=notes), str(tmp_path))
    assert lab.run(harnessed(lab), scheduler=scheduler)[0].measures["screen.gain"].value == 2


def test_a_worker_with_another_base_refuses_its_shards(client, scheduler, base, tmp_path, monkeypatch):
    shutil.copytree(base("llama"), tmp_path / "here" / "my-base")
    tiny.save(tmp_path / "there" / "my-base", "llama", rms_norm_eps=0.1)
    monkeypatch.setenv("EDITLEDGER_MODELS", str(tmp_path / "here"))
    client.run(lambda shelf: os.environ.update(EDITLEDGER_MODELS=shelf), str(tmp_path / "there"))
    lab = Lab(tmp_path / "workspace", "my-base")
    lab.freeze(lab.edit("x"))
    with pytest.raises(CheckFailed, match=r"differs in config\.json"):
        lab.run("x", scheduler=scheduler)


def test_a_worker_refuses_bytes_that_changed_on_the_way():
    with pytest.raises(CheckFailed, match="differs from what was sent"):
        worker.prove_live(b"changed", "0" * 64)


def test_a_lost_scheduler_leaves_the_stage_unfinished_and_its_address_out_of_the_record(lab):
    lab.freeze(lab.edit("x"))
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}), LocalCluster(n_workers=0, **LOOPBACK) as cluster:

        def close_once_joined():
            while len(cluster.scheduler.clients) < 2:  # one is its own
                time.sleep(0.02)
            cluster.close()

        threading.Thread(target=close_once_joined, daemon=True).start()
        with pytest.raises(Unfinished, match="cluster failed"):
            lab.run("x", scheduler=cluster.scheduler_address)
    assert events(lab, "x", "error") and "127.0.0.1" not in everything(lab)


def test_a_missing_extra_is_named(lab, monkeypatch):
    lab.freeze(lab.edit("x"))
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(BadInput, match=r"editledger\[cluster\]"):
        lab.run("x", scheduler="tcp://127.0.0.1:1")


def test_a_killed_workers_shard_runs_again_and_counts_once(lab, scheduler, trap):
    trap.write_text("die")
    lab.run("x", scheduler=scheduler)
    assert not trap.exists()
    assert_as_one_process(lab)


def test_guardrails_and_placebos_run_on_the_cluster_as_they_do_here(lab, scheduler, tmp_path):
    confirmations.due(lab, "x")
    [step] = lab.run_queue(scheduler=scheduler)
    here = Lab(tmp_path / "here", lab.model)
    wanted = confirmations.require_whole(here.run(confirmations.due(here, "x"))[0])
    assert step.action == "ran" and confirmations.require_whole(lab.show("x")) == pytest.approx(wanted, abs=1e-4)
