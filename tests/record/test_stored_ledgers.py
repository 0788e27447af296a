"""Ledgers written earlier, which every release must open, verify and rebuild. Never record the fixture anew."""

import shutil

import numpy as np
import pytest

import editledger
import every_family
import tiny
from editledger.adapters.lora import write_folder
from editledger.models import architectures
from editledger.models.checkpoint import Checkpoint
from editledger.models.stored import tensor_bytes
from lab import ROOT, Lab

HEAD = "e5e95fcf2887a23feb6ecef9f5034b27578640860a3b225fbdff6a541d5f4f64"
HEAD_2 = "7f36c0a40344c8638a72e01a04a8b9787289e557854320acc80f85288962c2dc"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(tiny.DATA / "ledger-format-1", tmp_path / "stored")


def test_a_format_1_ledger_opens_verifies_and_rebuilds(stored):
    verification = editledger.verify(head=HEAD, workspace=stored)
    assert (verification.problems, verification.warnings, verification.head) == ([], [], HEAD)
    assert [(entry.name, entry.state, entry.verdict) for entry in editledger.list_entries(workspace=stored)] == [
        ("assay", "done", "not-supported"),
        ("champion", "champion", "confirmed"),
        ("four-bit", "withdrawn", None),
        ("imported", "frozen", None),
        ("stacked", "done", "no-gain"),
    ]
    assert [built.frozen for built in editledger.build(workspace=stored)] == [True] * 4
    assert editledger.site(workspace=stored).drawn == 5


def test_work_goes_on_in_a_format_1_ledger(stored):
    assert editledger.run("imported", workspace=stored)[0].measures["screen.tasks"].value == 12
    first, again = editledger.run("stacked", replicate=True, workspace=stored)[0].runs
    assert first.measures["reference.vowels"] == again.measures["reference.vowels"]
    assert editledger.verify(head=HEAD, workspace=stored).ok


def test_a_stage_that_format_1_left_part_way_starts_again_whole(stored):
    record = stored / "ledger/stacked/record"
    first_shard = min(record.glob("*-shard-*")).name
    for event in record.iterdir():
        if event.name > first_shard:
            event.unlink()
    abandoned, whole = editledger.run("stacked", workspace=stored)[0].runs
    assert (abandoned.verdict, whole.verdict, whole.measures["tasks"].value) == ("invalid", "no-gain", 12)
    assert editledger.verify(workspace=stored).ok


def test_a_multimodal_entry_rebuilds_under_the_paths_that_format_1_gave_it(tmp_path, monkeypatch):
    every_family.save(tmp_path / "base", "qwen3_5")
    lab = Lab(tmp_path / "lab", tmp_path / "base")
    lab.write("ids.jsonl", [{"id": 1}])
    out, width = Checkpoint(tmp_path / "base").matrix("model.language_model.layers.1.mlp.down_proj").shape
    factors = {"lora_A": np.ones((1, width), np.float32), "lora_B": np.arange(out, dtype=np.float32)[:, None]}
    weights = tensor_bytes({f"model.layers.1.mlp.down_proj.{name}.weight": own for name, own in factors.items()})
    config = b'{"peft_type": "LORA", "r": 1, "target_modules": []}'
    write_folder(lab.root / "materials/lora", {"adapter_model.safetensors": weights, "adapter_config.json": config})
    lab.edit(
        "x", "adapter", edit={"adapter": "materials/lora"}, stage=[{"name": "screen", "tasks": "materials/ids.jsonl"}]
    )
    with monkeypatch.context() as released:
        released.setattr(architectures, "_in_memory", lambda _: "model.layers")
        assert lab.freeze("x")[0].build["paths"] == ["model.layers.1.mlp.down_proj"]
    assert lab.build("x")[0].frozen
    lab.export("x", tmp_path / "out")
    assert "model.language_model.layers.1" in (tmp_path / "out/adapter_config.json").read_text()


def test_a_format_2_ledger_opens_verifies_and_rebuilds(tmp_path):
    stored = shutil.copytree(tiny.DATA / "ledger-format-2", tmp_path / "stored")
    shutil.copytree(tiny.DATA / "ledger-format-1/base", stored / "base")
    verification = editledger.verify(workspace=stored)
    assert (verification.problems, verification.warnings, verification.head) == ([], [], HEAD_2)
    assert editledger.status(workspace=stored).tried[0].result == "champion +10/10"
    champion, stacked = editledger.build(workspace=stored)
    assert champion.frozen and "placebo3" in champion.arms and stacked.frozen
    assert editledger.site(workspace=stored).drawn == 2


def test_the_shipped_ledger_verifies():
    verification = editledger.verify(workspace=ROOT)
    assert verification.ok and verification.entries >= 5
