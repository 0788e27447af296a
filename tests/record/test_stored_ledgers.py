"""Ledgers written earlier, which every release must open, verify and rebuild. Never record the fixture anew."""

import shutil

import pytest

import editledger
import tiny
from lab import ROOT

HEAD = "e5e95fcf2887a23feb6ecef9f5034b27578640860a3b225fbdff6a541d5f4f64"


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


def test_the_shipped_ledger_verifies():
    verification = editledger.verify(workspace=ROOT)
    assert verification.ok and verification.entries >= 5
