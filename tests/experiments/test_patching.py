"""A patching assay from its files to its verdict, its page and the edit that follows."""

import json
import random
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from editledger import BadInput, InvalidRun
from editledger.engine.walk import Walk
from editledger.experiments.experiment import Experiment
from editledger.experiments.patching.judgement import NOISE, RANDOM, judge_patching, random_sets, select
from editledger.experiments.patching.patches import Patcher
from editledger.experiments.patching.schema import Patching, PatchingEntry
from editledger.experiments.patching.sites import Site
from editledger.experiments.runtime import Runtime
from editledger.formats.tasks import read_tasks
from editledger.record.events import Selection
from editledger.record.log import Record
from editledger.record.workspace import Workspace
from lab import ROOT

TEST_WORD = "window"


def item(split, number, **changes):
    opening = f"{number % 10} the {TEST_WORD if split == 'test' else 'garden'}"
    return {
        "id": f"{split}{number}",
        "split": split,
        "clean": f"{opening} [[digit:3]] was the",
        "corrupt": f"{opening} [[digit:7]] was the",
        "answer": "river",
        "foil": "stone",
    } | changes


def items(**changes):
    return [*(item("dev", i) for i in range(4)), *(item("test", i, **changes) for i in range(4))]


def draft(lab, name, rows=None, tables=None, **settings):
    lab.write(f"{name}.jsonl", rows or items())
    assay = {"kind": "patching", "materials": f"materials/{name}.jsonl", "select": 2} | settings
    return lab.entry(name, assay=assay, **tables or {})


def finished(lab, name, rows=None, tables=None, **settings):
    lab.freeze(draft(lab, name, rows, tables, **settings))
    return lab.run(name)[0]


def page(lab, name):
    return (lab.site().index.parent / f"entries/{name}/index.html").read_text()


@pytest.mark.parametrize("intervention", ["clean-into-corrupt", "corrupt-into-clean", "mean", "zero"])
def test_the_measures_follow_from_the_raw_scores(lab, intervention):
    predicted = {"prediction": [{"measure": "sweep.head.1.2", "high": 1e6}]}
    view = finished(lab, "a", tables=predicted, intervention=intervention)
    sweep, _, rows = ([json.loads(line) for line in (lab.root / file).open()] for file in view.runs[0].files[1:])
    sign, start = (1, "corrupt") if intervention == "clean-into-corrupt" else (-1, "clean")

    def margins(name):
        return -np.diff([row["log_probs"][name] for row in rows]).mean()

    def share(*names):
        return sign * (np.mean(list(map(margins, names))) - margins(start)) / (margins("clean") - margins("corrupt"))

    expected = {
        "gap": margins("clean") - margins("corrupt"),
        "recovered": share("together"),
        "over_noise": share("together") - share(*NOISE),
        "over_random": share("together") - share(*RANDOM),
        "best_random": max(map(share, RANDOM)),
        view.selected[1]: share(view.selected[1]),
    }
    assert {name: view.measures[f"test.{name}"].value for name in expected} == pytest.approx(expected, abs=1e-3)
    gap = sum(row["clean"] - row["corrupt"] for row in sweep)
    cells = {name: sign * sum(r["patched"][name] - r[start] for r in sweep) / gap for name in sweep[0]["patched"]}
    assert view.selected == sorted(cells, key=cells.get, reverse=True)[:2]
    assert view.measures["sweep.head.1.2"].value == pytest.approx(cells["head.1.2"])
    assert view.measures[f"dev.{view.selected[0]}"].value == pytest.approx(cells[view.selected[0]], abs=1e-3)
    assert (view.labels, view.predictions[0].outcome) == ([], "held")
    assert lab.verify().ok


def test_the_selection_is_on_disk_before_any_test_item_runs_and_cannot_depend_on_them(lab, monkeypatch):
    lab.freeze([draft(lab, "a", intervention="mean"), draft(lab, "b", items(foil="bread"), intervention="mean")])
    real, passes = Walk.start, set()

    def start(walk):
        selected = Record(Workspace(lab.root), "a").last(Selection) is not None
        passes.add((TEST_WORD in walk.engine.tokens.decode(walk.tree.token), selected))
        return real(walk)

    monkeypatch.setattr(Walk, "start", start)
    a, b = lab.run(["a", "b"])
    assert passes == {(False, False), (False, True), (True, True)}
    assert a.runs[0].details["sweep"] == b.runs[0].details["sweep"]
    assert a.measures["test.recovered"] != b.measures["test.recovered"]


def test_a_stopped_run_resumes_from_its_selection(lab, monkeypatch):
    whole = finished(lab, "whole", intervention="mean")
    lab.freeze(draft(lab, "a", intervention="mean"))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="stopped"):
        patch.setattr(Patcher, "evaluate", lambda *_: (_ for _ in ()).throw(OSError("stopped")))
        lab.run("a")
    monkeypatch.delattr(Patcher, "sweep")
    assert lab.run("a")[0].measures["test.recovered"].value == pytest.approx(whole.measures["test.recovered"].value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda real: lambda x, y: y, "did not arrive"), (lambda real: lambda x, y: 1.1 * real(x, y), "identity patch")],
)
def test_a_dead_or_leaking_hook_makes_the_run_invalid(lab, monkeypatch, fault, message):
    lab.freeze(draft(lab, "a", sites=["mlp"]))
    real = Walk.patch
    monkeypatch.setattr(Walk, "patch", lambda walk, path, *rest: (path, fault(real(walk, path, *rest)[1])))
    with pytest.raises(InvalidRun, match=message):
        lab.run("a")
    assert lab.show("a").verdict == "invalid"


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (items(corrupt="the [[digit:7]]"), {}, r"(?s)Item test0 does not line up.*\|3\|.*\n  <bos>\|.*\|7\n"),
        (items(clean="a 3", corrupt="a 7"), {"positions": "each"}, "Item test0 does not line up: .* that of item dev0"),
        (items(clean="a 3", corrupt="a 7"), {"positions": "spans"}, "Item test0 marks no span"),
        (items(clean="a [[b:3]]", corrupt="a [[b:7]]"), {"positions": "spans"}, "do not both mark b, digit"),
        (items(clean="so th", corrupt="to th", answer="e", joiner="none"), {}, "Item test0: One token spans"),
        (items(), {"sites": ["block"], "select": 4}, "there are 3 sites to select from"),
        (items(), {"sites": ["head", "mlp"], "positions": {"head": "all"}}, "one key for each of `sites`"),
        (items(), {"subspace": "materials/narrow.safetensors"}, r"of the shape \[64\]"),
        (items(), {"subspace": "materials/pairs.jsonl"}, "is not a safetensors file"),
    ],
)
def test_what_cannot_be_patched_is_refused_at_the_freeze(lab, rows, settings, message):
    save_file({"direction": torch.ones(8)}, lab.root / "materials/narrow.safetensors")
    with pytest.raises(BadInput, match=message):
        lab.freeze(draft(lab, "a", rows, **settings))


def test_prompts_of_different_lengths_line_up_by_their_spans(lab):
    rows = items(corrupt=f"so then the {TEST_WORD} [[digit:77]] was the")
    view = finished(lab, "a", rows, sites=["block"], positions="spans")
    assert {name.partition("@")[2] for name in view.runs[0].details["sweep"]} == {"digit", "last"}
    assert "In 4 of 8 items a span has more tokens" in view.freeze["remarks"][0]


@pytest.mark.parametrize(
    "last", [item("test", 9, clean="0 The garden [[digit:3]] was, the"), item("test", 9, group="first")]
)
def test_test_items_that_overlap_development_ones_are_labelled(lab, last):
    view = finished(lab, "a", [item("dev", 0, group="first"), *items()[1:], last], positions="last")
    assert view.labels == ["overlaps development"]
    assert "test9" in view.freeze["remarks"][0]


def test_test_items_seen_before_the_freeze_are_labelled_however_they_are_punctuated(lab):
    finished(lab, "first")
    respelt = [row | {side: row[side].replace("was", "was,") for side in ("clean", "corrupt")} for row in items()]
    assert finished(lab, "again", respelt).labels == ["reused"]
    fresh = [*items()[:4], *(item("test", i) for i in range(4, 8))]
    assert finished(lab, "fresh", fresh).labels == []


def test_copies_of_an_item_and_items_of_a_group_count_once(lab):
    more = [item("test", 0, id="copy"), item("test", 5, group="g"), item("test", 6, group="g")]
    details = finished(lab, "a", items() + more).runs[0].details["test"]
    assert (details["items"], details["units"]) == (7, 5)


def judged(seed, *, gap=4.0, together=3.0, noise=0.0, random_set=0.0, best_random=0.0, size=1, count=30):
    """Invented scores, in groups of `size` that share their luck."""
    chance, rows = random.Random(seed), []
    for split in ("dev", "test"):
        for group in range(count):
            means = {"clean": gap, "together": together, **dict.fromkeys(NOISE, noise)}
            means |= dict.fromkeys(RANDOM, random_set) | {"random1": best_random}
            margins = {name: mean + chance.gauss(0, 1) for name, mean in means.items()}
            margins |= dict.fromkeys(("corrupt", "unpatched", "identity", "mlp.0"), 0.0)
            row = {"split": split, "unit": f"g{group}", "text": {}, "norms": dict.fromkeys(("together", *NOISE), 1)}
            row["log_probs"] = {name: [margin, 0.0] for name, margin in margins.items()}
            rows += [row | {"item": f"{group}-{i}"} for i in range(size)]
    sweep = [{"clean": 1, "corrupt": 0, "patched": {"mlp.0": 1, "mlp.1": 0.5}, "tokens": {}}]
    assay = {"kind": "patching", "materials": "-", "sites": ["mlp"], "select": 1}
    entry = PatchingEntry(title="t", author="a", hypothesis="h", base={"model": "m"}, assay=assay)
    return judge_patching(entry, sweep, rows)


@pytest.mark.parametrize(
    "flaw",
    [
        {},
        {"gap": -4, "together": -3},
        {"together": 0},
        {"noise": 3},
        {"random_set": 3},
        {"best_random": 4},
        {"count": 4, "gap": 40, "together": 30},
    ],
)
def test_each_part_of_the_rule_can_fail_an_assay(flaw):
    assert judged(0, **flaw).verdict == ("not-supported" if flaw else "worth-following")


def test_the_interval_covers_the_true_share_and_copies_within_a_group_do_not_narrow_it():
    intervals = [judged(seed).measures["test.recovered"] for seed in range(40)]
    assert sum(each.low < 0.75 < each.high for each in intervals) >= 35
    standard_error = np.hypot(1, 0.75) / 4 / np.sqrt(30)
    assert np.mean([each.high - each.low for each in intervals]) == pytest.approx(3.92 * standard_error, rel=0.1)
    assert vars(judged(0, size=5).measures["test.recovered"]) == pytest.approx(vars(intervals[0]))


def test_selection_is_by_signed_share_among_the_finest_parts_and_never_the_last_block():
    def selected(sites, **shares):
        effects = {Site.named(name.replace("_", ".")): share for name, share in shares.items()}
        return [site.name for site in select(Patching(kind="patching", materials="-", sites=sites, select=2), effects)]

    assert selected(["head", "attn", "mlp"], head_0_0=-9, head_0_1=1, attn_0=5, mlp_0=2, mlp_1=1) == [
        "mlp.0",
        "head.0.1",
    ]
    assert selected(["block"], block_0=0.1, block_1=0.2, block_2=1) == ["block.1", "block.0"]


@given(st.lists(st.floats(0.01, 1), min_size=32, max_size=32), st.integers(1, 4))
def test_random_sets_have_the_selected_sites_layers_and_none_of_the_sites(values, count):
    assay = Patching(kind="patching", materials="-", select=count)
    effects = {Site("head", i // 8, i % 8): value for i, value in enumerate(values)}
    selected = select(assay, effects)
    sets = random_sets(assay, effects, selected)
    for sites in sets.values():
        assert [site.layer for site in sites] == [site.layer for site in selected]
        assert len({*sites, *selected}) == 2 * count
    assert len(set(map(tuple, sets.values()))) > 3


def test_a_random_set_takes_the_nearest_layer_and_an_idle_or_selected_site_only_at_last():
    assay = Patching(kind="patching", materials="-", sites=["mlp"])
    effects = {Site("mlp", layer): share for layer, share in enumerate([0.1, 0.0, 0.9, 0.8, 0.2])}
    for count, layers in ((1, [3]), (2, [0, 4]), (3, [0, 1, 4])):
        selected = select(assay.model_copy(update={"select": count}), effects)
        for sites in random_sets(assay, effects, selected).values():
            assert sorted(site.layer for site in sites) == layers


def test_the_page_has_the_maps_the_materials_and_words_that_fit(lab):
    finished(
        lab, "restored", sites=["head", "block", "mlp"], positions={"head": "all", "block": "spans", "mlp": "last"}
    )
    finished(lab, "ablated", sites=["head"], positions="spans", intervention="zero")
    lab.freeze(draft(lab, "frozen"))
    restored, ablated = page(lab, "restored"), page(lab, "ablated")
    assert restored.count("<svg") == 4
    assert all(text in restored for text in ("digit: 3→7", "head 3", f"0 the {TEST_WORD} 7 was the", "recovered"))
    assert "is set to zero" in ablated and "is set to zero" not in restored
    assert "enough for it" in restored and "enough for it" not in ablated
    assert "19 random sets" in page(lab, "frozen")


def test_showing_an_assay_imports_neither_torch_nor_numpy(lab):
    view = finished(lab, "a")
    script = f"""if True:
        import sys, editledger
        from editledger import terminal
        terminal.shown(editledger.show("a", workspace={str(lab.root)!r}))
        assert not {{"torch", "numpy"}} & set(sys.modules)"""
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert view.selected[0] in shown


@pytest.mark.parametrize(("part", "recipe"), [("head", "components"), ("block", "ablation")])
def test_new_from_a_finished_assay_drafts_the_edit_of_its_sites(lab, part, recipe):
    lab.freeze(draft(lab, "a", sites=[part], positions="spans"))
    lab.new("copy", source="a")
    assert "assay" in tomllib.loads((lab.root / "ledger/copy/entry.toml").read_text())

    [view] = lab.run("a")
    created = lab.new("edit", source="a")
    entry = tomllib.loads((lab.root / "ledger/edit/entry.toml").read_text())
    assert (entry["edit"], entry["builds_on"]) == ({"recipe": recipe, "assay": "a"}, ["a"])
    assert created.materials == [entry["stage"][0]["tasks"]]
    task = read_tasks(lab.root / created.materials[0])[0]
    assert (task.prompt, task.choices[task.correct]) == (f"0 the {TEST_WORD} 3 was the", " river")

    experiment = Experiment(Runtime(lab.root), "a")
    finding = experiment.kind.finding(experiment)
    assert finding.sites == list(dict.fromkeys(name.partition("@")[0] for name in view.selected))
    assert [pair.id for pair in finding.pairs] == [f"a/dev{i}" for i in range(4)]


def test_the_drafted_edit_runs_as_it_stands_and_changes_the_selected_heads_layers(lab):
    selected = finished(lab, "a").selected
    lab.new("edit", source="a")
    lab.freeze("edit")
    [view] = lab.run("edit")
    assert view.build["arms"]["edit"]["changed"] == len({Site.named(name).layer for name in selected})
    assert view.predictions[0].outcome in ("held", "missed")


def test_the_ablation_drafted_from_blocks_runs_as_it_stands(lab):
    finished(lab, "a", sites=["block"], positions="last")
    lab.new("edit", source="a")
    lab.freeze("edit")
    assert lab.run("edit")[0].predictions[0].outcome in ("held", "missed")


def test_the_indirect_object_files_equal_their_scripts_output(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools/materials/ioi.py", tmp_path], check=True)
    made = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert len(made) == 3
    assert made == {name: (ROOT / "materials" / name).read_bytes() for name in made}
