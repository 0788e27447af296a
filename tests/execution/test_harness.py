import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from editledger import BadInput, Unfinished
from editledger.record.redaction import scrubbed
from fake_vllm import FakeVllm
from recorded import events, everything, outcomes

STAGE = {"name": "screen", "tasks": "materials/ids.jsonl", "controls": 0, "shard_size": 2}


def harnessed(lab, stage=None, **settings):
    lab.write("ids.jsonl", [{"id": f"t{i}"} for i in range(4)])
    (lab.root / "agent.py").write_bytes((Path(__file__).parents[1] / "fake_harness.py").read_bytes())
    harness = {"command": [sys.executable, "agent.py", "{tasks}", "{out}"], "timeout": 100} | settings
    lab.freeze(lab.edit("x", stage=[STAGE | {"harness": harness} | (stage or {})]))
    return "x"


@pytest.fixture(autouse=True)
def notes(tmp_path, monkeypatch):
    (folder := tmp_path / "notes").mkdir()
    monkeypatch.setenv("HARNESS_NOTES", str(folder))
    monkeypatch.setenv("EDITLEDGER_API_KEY", "hush-1234")
    monkeypatch.delenv("EDITLEDGER_SERVER", raising=False)
    return folder


def alive(notes):
    return [path.stem for path in notes.glob("*.pid") if psutil.pid_exists(int(path.stem))]


def test_a_harness_runs_its_arms_at_once_on_the_frozen_adapters(lab):
    [view] = lab.run(harnessed(lab))
    assert (view.verdict, view.measures["screen.gain"].value) == ("advances", 2)
    assert view.measures["screen.edit.tool_calls"].value == 3 and lab.verify().ok
    assert view.runs[0].source == "harness" and not view.runs[0].probes
    assert view.runs[0].environment["liveness"].startswith("not proven")
    assert list(view.runs[0].environment["harness_files"]) == ["agent.py"]

    [log] = [lab.root / path for path in events(lab, "x", "shard")[0]["files"] if "-edit-" in path]
    assert view.build["arms"]["edit"]["files"]["adapter_model.safetensors"] in log.read_text()
    assert not any(private in everything(lab) for private in (sys.executable, "my workspace"))
    log.write_text("rewritten")
    assert not lab.verify().ok


@pytest.mark.parametrize(
    ("does", "why"),
    [("drop", "lacks task t0"), ("add", "foreign task stray"), ("double", "already in"), ("nothing", "no file")],
)
def test_a_harness_must_account_for_exactly_its_tasks(lab, monkeypatch, does, why):
    monkeypatch.setenv("HARNESS_DOES", does)
    with pytest.raises(BadInput, match=why):
        lab.run(harnessed(lab))
    assert not outcomes(lab, "x")


def test_a_crash_keeps_its_log_and_the_run_resumes(lab, monkeypatch):
    monkeypatch.setenv("HARNESS_DOES", "crash")
    with pytest.raises(Unfinished, match="status 1 for edit") as failure:
        lab.run(harnessed(lab))
    assert "no space left" in (lab.root / str(failure.value).split()[-1].rstrip(".")).read_text()
    assert len([row for row in outcomes(lab, "x") if row["arm"] == "edit"]) == 2

    monkeypatch.delenv("HARNESS_DOES")
    assert lab.run("x")[0].verdict == "advances" and len(outcomes(lab, "x")) == 12


def test_a_missing_program_is_named(lab):
    with pytest.raises(Unfinished, match="status 127"):
        lab.run(harnessed(lab, command=["no-such-agent"]))
    assert "no-such-agent: No such file" in everything(lab)


def test_a_harness_is_ended_at_its_time_limit(lab, monkeypatch, notes):
    monkeypatch.setenv("HARNESS_DOES", "hang")
    with pytest.raises(Unfinished, match="past its 2 seconds"):
        lab.run(harnessed(lab, timeout=2))
    assert not alive(notes) and not outcomes(lab, "x")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans back")
def test_no_child_outlives_a_harness_or_a_killed_run(lab, monkeypatch, notes):
    command = [sys.executable, "-m", "editledger", "-C", lab.root, "run", harnessed(lab)]
    with subprocess.Popen(command, env=os.environ | {"HARNESS_DOES": "hang"}) as run:
        while len(alive(notes)) < 6 and run.poll() is None:
            time.sleep(0.05)
        run.kill()
    assert len(list(notes.glob("*.pid"))) == 6
    deadline = time.monotonic() + 60
    while alive(notes) and time.monotonic() < deadline:
        time.sleep(0.05)

    monkeypatch.setenv("HARNESS_DOES", "daemon")
    lab.run("x")
    assert len(list(notes.glob("*.pid"))) == 18 and not alive(notes)


def test_a_served_harness_is_given_its_own_arm_and_a_restart_fails_no_task(lab):
    with FakeVllm(lab.model) as server:
        server.fault = lambda body: "restart" if body.get("user") == "edit" else None
        with pytest.raises(Unfinished, match="restarted"):
            lab.run(harnessed(lab, {"server": {"kind": "vllm"}}), server=server.address)
        assert not outcomes(lab, "x")

        server.fault = lambda body: None
        [view] = lab.run("x", server=server.address)
    assert view.runs[0].probes[-1]["arms"]["edit"]["shift"] > 0.01
    named = {(body["user"], body["model"].split("-")[0]) for body in server.requests if "user" in body}
    assert named == {(arm, arm) for arm in ("reference", "reference2", "edit")}
    assert "calling <address> with <secret>" in everything(lab)
    assert not any(private in everything(lab) for private in ("hush-1234", "127.0.0.1"))


@pytest.mark.parametrize("address", ["http://gpu-7.lab:8000", "https://me:pw@gpu-7.lab/api", "gpu-7.lab:8786"])
def test_a_host_is_scrubbed_however_a_log_spells_it(address):
    log = "Pool(host='gpu-7.lab', retry) gpu-7.lab:8000 in /data/my runs/a.py"
    assert scrubbed(log, address=address, folders=[Path("/data/my runs")]) == (
        "Pool(host='<address>', retry) <address> in ./a.py"
    )
