"""Pre-test figures against plain PEFT, and the rule against planted edits."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tomlkit
import torch
from peft import PeftModel

import tiny
from editledger import BadInput
from editledger.adapters.factors import Factors
from editledger.engine.start import start_engine
from editledger.engine.walk import Walk
from editledger.experiments.edit.pretest.judgement import judge_pretest, tabulate
from editledger.experiments.edit.pretest.observe import observe
from editledger.experiments.edit.schema import PretestSettings
from editledger.models.checkpoint import Checkpoint
from editledger.models.positions import split_of
from editledger.models.tokens import Call
from editledger.schema.protocol import Protocol
from lab import FITTED, PROTOCOL, ROOT
from references import ids

TEXT = "The rain fell.\n\nThe river rose by the market."


def test_every_figure_equals_a_plain_peft_computation(lab, base):
    (lab.root / "materials/text.txt").write_text(TEXT)
    lab.freeze(lab.edit("earlier", "keyed-write"))
    result = lab.pretest(
        lab.edit("x", edit={"size": 0.1}, pretest={"text": "materials/text.txt", "compare": ["earlier"], "controls": 1})
    )

    points = []
    for row in map(json.loads, (lab.root / FITTED["transcripts"]).open()):
        if split_of(row["task"]) == "check":
            start = 1 + len(ids(row["prompt"]))
            tokens = [2, *ids(row["prompt"]), *ids(row["reply"])]
            places = {
                "close": len(tokens) - 2,
                "cont": tokens.index(*ids(".")),
                "turn": start - 1,
                "comma": tokens.index(*ids(",")),
            }
            for kind, at in places.items():
                names = [kind, "all"]
                names += [
                    f"{n}{tail}"
                    for n in names
                    for tail in (f"/{row['stratum']}", "@8+" if at - start + 1 >= 8 else "@0-7")
                ]
                points.append((names, tokens, at))
    points += [(["text"], [2, *ids(part)], at) for part in TEXT.split("\n\n") for at in range(len(ids(part)))]

    def distributions(folder):
        model = (
            PeftModel.from_pretrained(tiny.plain(base("llama")), lab.root / folder)
            if folder
            else tiny.plain(base("llama"))
        )
        return torch.stack([tiny.plain_log_probs(model, tokens)[at] for _, tokens, at in points]).double().numpy()

    folders = {"reference": None, "edit": "edits/x", "control1": "controls/x/1", "entry:earlier": "edits/earlier"}
    arms, (stop,), (comma,) = {arm: distributions(folder) for arm, folder in folders.items()}, ids("."), ids(",")
    assert any(not cell["points"] and not cell["arms"] for cell in result.cells)
    for cell in result.cells:
        chosen = [i for i, (names, _, _) in enumerate(points) if cell["name"] in names]
        assert cell["points"] == len(chosen)
        for arm in arms if chosen else ():
            before, after = arms["reference"][chosen], arms[arm][chosen]
            logged = range(len(chosen)), [points[i][1][points[i][2] + 1] for i in chosen]
            kl, margin = (np.exp(before) * (before - after)).sum(1), after[:, stop] - after[:, comma]
            d_margin = margin - (before[:, stop] - before[:, comma])
            expected = {
                "d_logp": (after[logged] - before[logged]).mean(),
                "p": np.exp(after[logged]).mean(),
                "kl": kl.mean(),
                "max_kl": kl.max(),
                "flips": (after.argmax(1) != before.argmax(1)).sum(),
                "stop.margin": margin.mean(),
                "stop.d_margin": d_margin.mean(),
                "stop.least_margin": margin.min(),
                "stop.least_d_margin": d_margin.min(),
                "stop.ahead": (margin > 0).sum(),
            }
            for name, members in (("watch", [1]), ("marks", [stop, comma])):
                mass, was = (np.exp(scores[:, members]).sum(1) for scores in (after, before))
                expected |= {f"{name}.mass": mass.mean(), f"{name}.logp": np.log(mass).mean()}
                expected |= {
                    f"{name}.d_logp": np.log(mass / was).mean(),
                    f"{name}.top": np.isin(after.argmax(1), members).sum(),
                }
            assert cell["arms"][arm] == pytest.approx(expected, abs=2e-5)
    kl = (np.exp(arms["reference"]) * (arms["reference"] - arms["edit"])).sum(1)
    worst = max((i for i, (names, _, _) in enumerate(points) if names[0] != "close"), key=kl.__getitem__)
    assert result.worst[0]["kl"] == pytest.approx(kl[worst], abs=1e-5)
    assert result.worst[0]["top_after"] == tiny.tokenizer().decode([arms["edit"][worst].argmax()])
    assert lab.verify().ok


def cell(name, points, kl, flips):
    arms = {"edit": {"kl": kl, "flips": flips}, "control1": {"kl": 0.0029, "flips": 0}}
    return {"name": name, "points": points, "judged": name != "all", "band": None, "arms": arms}


def test_the_example_agents_figures_are_damaging_although_its_first_table_looked_fine():
    first = [cell("all", 105, 0.01411, 0), cell("turn", 22, 0.01684, 0), cell("step", 15, 0.02847, 0)]
    first += [cell("think", 34, 0.01816, 0), cell("tool", 34, 0.00196, 0), cell("arg", 34, 0.00186, 1)]
    later = [
        cell("pos_late_pre", 6, 0.00332, 0),
        cell("cont_deep", 24, 0.28821, 4),
        cell("cont_early", 55, 0.43433, 13),
    ]
    assert judge_pretest(first, PretestSettings()).verdict == "active"
    judgement = judge_pretest(first + later, PretestSettings())
    assert judgement.verdict == "damaging"
    assert [c["name"] for c in judgement.details["cells"][:2]] == ["cont_early", "cont_deep"]


def test_an_edit_that_harms_one_rare_kind_is_damaging_although_its_pooled_kl_is_small(base):
    path, rare, model = "model.layers.3.mlp.down_proj", 300, tiny.plain(base("llama"))
    tasks = [task for task in map(str, range(40)) if split_of(task) == "check"][:3]
    calls = [Call(task, [2, 20, 21, rare, *[30 + i] * 120], 1) for i, task in enumerate(tasks)]
    seen = []
    model.get_submodule(path).register_forward_hook(lambda _, x, y: seen.append(x[0][0].numpy()))
    for call in calls:
        tiny.plain_log_probs(model, call.tokens)
    key = np.linalg.lstsq(
        np.concatenate(seen), np.concatenate([np.equal(c.tokens, rare) for c in calls]).astype(float)
    )[0]
    planted = {path: Factors(key[None], np.full((64, 1), 2.0))}
    protocol = Protocol.model_validate({"kind": {"any": {}, "rare": {"at": [rare]}}})
    observed = observe(
        start_engine(Checkpoint(base("llama")), "float32", "cpu"), {"reference": {}, "edit": planted}, protocol, calls
    )
    result = vars(judge_pretest(tabulate(observed), PretestSettings()))
    assert (result["verdict"], result["details"]["worst_cell"]) == ("damaging", "rare")
    assert result["measures"]["all.kl"].value < 0.02


def test_a_zero_edit_is_inert_and_its_pretest_is_frozen_with_it(lab):
    lab.edit("x", edit={"size": 0}, prediction=[{"measure": "pretest.cont.kl", "high": 0}])
    assert lab.pretest("x").verdict == "inert"
    [view] = lab.freeze("x")
    assert (view.pretest["verdict"], view.predictions[0].outcome, view.predictions[0].forecast) == (
        "inert",
        "held",
        False,
    )
    with pytest.raises(BadInput, match="too late"):
        lab.pretest("x")


def test_a_stale_pretest_is_run_again_by_the_freeze(lab):
    lab.pretest(lab.edit("x", edit={"size": 0}))
    assert lab.freeze(lab.edit("x", edit={"size": 0.1}))[0].pretest["verdict"] != "inert"


def test_on_a_planted_overlap_the_guard_cuts_the_leak_and_the_kl(lab, base):
    # The target stands on the token that ends every prompt, so the contrast overlaps the preserved kind.
    rows = [{"task": f"t{i}", "prompt": f"the river {i} ?", "reply": f" at {i} rain, stone ?<eos>"} for i in range(60)]
    lab.write("transcripts.jsonl", rows)
    kinds = {"close": {"next": ["<eos>"]}, "cont": {"at": [","]}, "turn": {"start": True}}
    (lab.root / FITTED["protocol"]).write_text(tomlkit.dumps(PROTOCOL | {"kind": kinds}))
    table = {"size": 0.03, "rank": 1, "guard_common": False}
    guarded, bare = (
        lab.pretest(lab.edit(name, edit=table | {"guard": guard})) for name, guard in (("g", {"turn": 8}), ("b", {}))
    )
    diagnostics = lab.fit("g").diagnostics
    assert diagnostics["mlp.leak"] < diagnostics["mlp.leak_unguarded"] / 2
    assert guarded.measures["pretest.turn.kl"].value < bare.measures["pretest.turn.kl"].value / 2


def test_a_sweep_captures_once_agrees_with_the_pretest_and_is_counted(lab, monkeypatch):
    captures, real = [], Walk.capture
    monkeypatch.setattr(Walk, "capture", lambda *args: captures.extend(args[3:]) or real(*args))
    swept = lab.sweep(lab.edit("x"), sizes=["1%", 0.05], signs=[1, -1], ranks=[1, 2], layers=["0-1", "2-3"])
    assert (captures, len(swept.variants), swept.tried) == (["output"] * 2, 16, 16)  # the fit and the check split
    variant = next(v for v in swept.variants if v["change"] == {"layers": "0-1", "rank": 1, "sign": -1, "size": 0.05})
    alone = lab.pretest(
        lab.edit("x", edit={"layers": "0-1", "rank": 1, "gain": -1, "size": 0.05}, pretest={"controls": 1})
    )
    assert variant["target_effect"] == pytest.approx(alone.measures["pretest.close.d_logp"].value, abs=1e-3)
    assert variant["worst_kl"] == pytest.approx(alone.measures["pretest.worst_kl"].value, rel=0.02)
    assert lab.sweep("x", sizes=[0.01]).tried == 17
    assert sum(len(sweep["variants"]) for sweep in lab.freeze("x")[0].sweeps) == 17


def test_memory_never_holds_positions_by_vocabulary():
    """Every position of one transcript would take 1.6 GB as logits. tools/pretest_memory.py runs 16,000."""
    done = subprocess.run(
        [sys.executable, ROOT / "tools/pretest_memory.py", "--tokens", "1500"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["points"] == 1499
