"""The NP/Z assay against one sequence at a time with a forward hook."""

import csv
import json
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import editledger
import tiny
from editledger import InvalidRun
from editledger.engine.score import log_probs
from editledger.engine.start import start_engine
from editledger.engine.updates import Updates
from editledger.engine.walk import Walk
from editledger.experiments.npz import patches as npz
from editledger.experiments.npz.judgement import select
from editledger.experiments.npz.page import NpzTeller
from editledger.experiments.npz.schema import Assay
from editledger.formats.families import CONDITIONS, read_families
from editledger.models.checkpoint import Checkpoint
from editledger.models.locate import locate
from editledger.models.nf4 import converted
from editledger.pages.markdown import document
from editledger.pages.story import story
from editledger.record.events import Selection
from editledger.record.log import Record
from editledger.record.workspace import Workspace
from editledger.schema.base import Base
from editledger.schema.measures import Measure
from lab import ROOT, SHARED, Lab
from references import DYNAMIC_ROPE

FAMILIES = read_families(ROOT / "materials/npz-families.csv")[:2]
OTHER_PUNCTUATION = dict(zip(CONDITIONS, np.array(CONDITIONS)[[1, 0, 3, 2]], strict=True))


class Reference:
    def __init__(self, folder, site):
        self.model, self.site = tiny.plain(folder), site
        self.blocks = next(
            m for p, m in self.model.named_modules() if p.endswith((".layers", ".h")) and "vision" not in p
        )
        self.run = cache(self.run)

    def module(self, block):
        own = self.blocks[block]
        if self.site == "block":
            return own
        if hasattr(own, "post_feedforward_layernorm"):
            return own.post_attention_layernorm if self.site == "attn" else own.post_feedforward_layernorm
        return own.mlp if self.site == "mlp" else (own.attn.c_proj if hasattr(own, "attn") else own.self_attn.o_proj)

    def run(self, prefix, completion, block=0, value=None):
        """The completion's summed log-probability, and the state at the prefix's last token."""
        head, whole = (
            [2, *tiny.tokenizer().encode(text, add_special_tokens=False)] for text in (prefix, prefix + completion)
        )
        seen = []

        def hook(_, __, output):
            seen.append(output[0, len(head) - 1].clone())
            if value is not None:
                output[0, len(head) - 1] = value

        with self.module(block).register_forward_hook(hook):
            scores = tiny.plain_log_probs(self.model, whole)
        return sum(float(scores[i - 1, whole[i]]) for i in range(len(head), len(whole))), seen[0], len(head) - 1


CASES = [(family, "block") for family in [*tiny.FAMILIES, "plain"]]
CASES += [(family, site) for family in ("gpt2", "llama", "gemma4_text") for site in ("attn", "mlp")]


@pytest.mark.parametrize(("family", "site"), CASES)
def test_every_raw_score_equals_the_hook_references(base, tmp_path, family, site):
    folder = tiny.save(tmp_path, "llama", rope_parameters=DYNAMIC_ROPE) if family == "plain" else base(family)
    engine, assay = start_engine(Checkpoint(folder), "float32", "cpu"), Assay(kind="npz", materials="-", site=site)
    assert bool(engine.plain) == (family == "plain")
    ours = npz.Npz(engine, assay)
    sweep, controlled = ours.sweep(FAMILIES), ours.evaluate(FAMILIES, 2) + ours.evaluate(FAMILIES[:1], 2)
    assert {row["block"] for row in sweep} == {None, 0, 1, 2}
    assert len(controlled) == 3 * 4 * 7

    reference = Reference(folder, site)
    for row in sweep + controlled:
        own, condition, block = (
            next(f for f in FAMILIES if f.name == row["family"]),
            row["condition"],
            row["block"] or 0,
        )
        _, state, position = reference.run(own.prefixes[condition], own.main, block)
        _, donor, donor_position = reference.run(own.prefixes[OTHER_PUNCTUATION[condition]], own.main, block)
        value = {"baseline": None, "cross": donor, "identity": state}.get(row["intervention"])
        if "scale" in row:
            raw = reference.run(own.lexical[condition], own.main, block)[1] - state
            if row["intervention"] != "lexical":
                item = npz._Item(own, condition, [], [], [], 0)
                raw = torch.from_numpy(npz._gaussian(assay, item, block, row["intervention"], 64))
            value = state + raw * (wanted := (donor - state).norm()) / raw.norm()
            logged = [row[key] for key in ("requested_norm", "actual_norm", "raw_norm", "scale")]
            assert logged == pytest.approx(
                torch.stack([wanted, wanted, raw.norm(), wanted / raw.norm()]).tolist(), rel=1e-4
            )
        for key, completion in (("main_logp", own.main), ("object_logp", own.object), ("first_word_logp", " was")):
            assert row[key] == pytest.approx(
                reference.run(own.prefixes[condition], completion, block, value)[0], abs=1e-4
            )
        assert row["recipient_position"] == position
        assert row["intervention"] != "cross" or row["donor_position"] == donor_position


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("form", ["bfloat16", "nf4"])
def test_an_identity_patch_changes_nothing_in_low_precision(base, family, form):
    checkpoint = Checkpoint(base(family))
    engine = start_engine(converted(checkpoint) if form == "nf4" else checkpoint, "bfloat16", "cpu")
    rows = npz.Npz(engine, Assay(kind="npz", materials="-")).evaluate(FAMILIES, 1)
    scores = {
        name: [row["main_logp"] for row in rows if row["intervention"] == name]
        for name in ("baseline", "identity", "cross")
    }
    assert (engine.plain, engine.dtype) == (None, torch.bfloat16)
    assert scores["identity"] == pytest.approx(scores["baseline"], abs=1e-4)
    assert scores["cross"] != pytest.approx(scores["baseline"], abs=1e-2)
    assert 0 < max(abs(row["actual_norm"] / row["requested_norm"] - 1) for row in rows if "scale" in row) < 0.05


def test_the_measures_follow_the_protocols_formulas(lab):
    lab.freeze(lab.assay("a", prediction=[{"measure": "selected_block", "low": 0, "high": 2}]))
    [view] = lab.run("a")
    block, rows = (
        view.measures["selected_block"].value,
        [json.loads(line) for line in (lab.root / view.runs[0].files[-1]).open()],
    )

    def margins(intervention):
        chosen = [row for row in rows if row["intervention"] == intervention]
        return np.array([row["main_logp"] - row["object_logp"] for row in chosen]).reshape(
            6, 2, 2
        )  # family, verb, comma

    def effect(intervention):
        oriented = (margins(intervention) - margins("baseline")) * [1, -1]
        return oriented[:, 0] - oriented[:, 1]

    comma = np.diff(margins("baseline"))[..., 0]
    expected = {
        "baseline_interaction": comma[:, 0] - comma[:, 1],
        "patch_into_no_comma": effect("cross")[:, 0],
        "patch_into_comma": effect("cross")[:, 1],
        "patch_interaction": effect("cross"),
        "over_lexical": effect("cross") - effect("lexical"),
        "over_random": effect("cross") - sum(effect(f"random{k}") for k in (1, 2, 3)) / 3,
    }
    assert {name: view.measures[f"test.{name}"].value for name in expected} == pytest.approx(
        {k: v.mean() for k, v in expected.items()}
    )
    assert {(row["split"], row["block"]) for row in rows} == {("test", None), ("test", block)}
    assert view.runs[0].details["curve"][int(block)]["value"] == pytest.approx(
        view.measures["dev.patch_interaction"].value
    )
    needed = [view.measures["dev.patch_interaction"].value, *(v.mean() for k, v in expected.items() if "into" not in k)]
    assert view.verdict == ("worth-following" if min(needed) > 0 else "not-supported")
    assert view.predictions[0].outcome == "held"
    assert lab.verify().ok


def test_selection_takes_the_largest_signed_mean_and_the_earlier_of_equals():
    assert select([Measure(value) for value in (-9, 2, 1, 2)]) == 1
    assert select([Measure(value) for value in (-9, -1, -3)]) == 1


def test_the_selection_is_on_disk_before_any_test_family_runs_and_cannot_depend_on_them(lab, monkeypatch):
    lab.freeze(lab.assay("a"))
    with (path := lab.root / "materials/families.csv").open() as file:
        rows = list(csv.DictReader(file))
    nouns = [row["noun_phrase"] for row in rows if row["split"] == "test"]
    with path.open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"noun_phrase": "the other thing"} if row["split"] == "test" else row for row in rows)
    lab.freeze(lab.assay("b"))

    real, passes = Walk.start, []

    def start(walk):
        text = walk.engine.tokens.decode(walk.tree.token)
        selected = Record(Workspace(lab.root), "a").last(Selection) is not None
        passes.append((any(noun in text for noun in nouns), selected))
        return real(walk)

    monkeypatch.setattr(Walk, "start", start)
    a, b = lab.run(["a", "b"])
    assert {(False, False), (True, True)} <= set(passes)
    assert (True, False) not in passes
    assert a.runs[0].details["curve"] == b.runs[0].details["curve"]
    assert a.measures["selected_block"] == b.measures["selected_block"]
    assert a.measures["test.patch_interaction"] != b.measures["test.patch_interaction"]


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda real: lambda x, y: y, "did not arrive"),
        (
            lambda real: lambda x, y: real(x, y) * torch.linspace(1, 1.5, y.shape[1])[:, None] ** (~_nouns(real, x, y)),
            "identity patch",
        ),
    ],
)
def test_a_dead_or_leaking_hook_aborts_the_assay_and_it_may_be_tried_again(lab, monkeypatch, hook, message):
    lab.freeze(lab.assay("a"))
    real = Walk.patch
    with monkeypatch.context() as patch, pytest.raises(InvalidRun, match=message):
        patch.setattr(Walk, "patch", lambda walk, path, *rest: (path, hook(real(walk, path, *rest)[1])))
        lab.run("a")
    view = lab.show("a")
    assert (view.verdict, view.measures) == ("invalid", {})
    assert message in view.runs[0].errors[0]
    assert lab.run("a")[0].verdict in ("worth-following", "not-supported")
    assert lab.verify().ok


def _nouns(patch, x, y):
    return ~patch(x, y * torch.nan).isnan()


def spelled_out(split, noun=("river", "river"), actors=("cook", "child")):
    prefixes = [
        f"As the {{actor}} {verb}{mark} the {split} {word}"
        for verb in ("ate", "slept")
        for mark, word in zip(("", ","), noun, strict=True)
    ]
    about = {"family": split, "split": split, "actor": actors[0], "other_actor": actors[1]}
    return (
        about
        | dict(zip(CONDITIONS, prefixes, strict=True))
        | {"main_completion": "was cold.", "object_completion": "we left."}
    )


def test_prefixes_may_be_spelled_out_and_must_end_alike(lab):
    for name, noun in (("aligned", ("river", "river")), ("askew", ("river", "stone"))):
        lab.write(f"{name}.jsonl", [spelled_out("dev"), spelled_out("test", noun)])
        lab.freeze(lab.entry(name, assay={"kind": "npz", "materials": f"materials/{name}.jsonl"}))
    assert "test.over_random" in lab.run("aligned")[0].measures
    with pytest.raises(InvalidRun, match="Bad alignment in family test"):
        lab.run("askew")


def test_a_zero_control_direction_aborts(base):
    engine = start_engine(Checkpoint(base("llama")), "float32", "cpu")
    same_actor = replace(FAMILIES[0], lexical=FAMILIES[0].prefixes)
    with pytest.raises(InvalidRun, match="zero direction"):
        npz.Npz(engine, Assay(kind="npz", materials="-")).evaluate([same_actor], 1)


def test_an_assay_frozen_after_its_test_families_were_seen_is_marked_reused(base, tmp_path):
    lab = Lab(tmp_path, base("gpt2"))
    lab.freeze([lab.assay("first"), lab.assay("together", "mlp")])
    lab.run("first")
    lab.freeze(lab.assay("later", "attn"))
    assert [view.labels for view in lab.run(["together", "later"])] == [[], ["reused"]]


def rewritten(lab, change):
    """The shipped families, with each test family changed."""
    with (ROOT / "materials/npz-families.csv").open() as file:
        rows = [row | change(row) if row["split"] == "test" else row for row in csv.DictReader(file)]
    lab.write("changed.jsonl", rows)
    return lab.entry("changed", assay={"kind": "npz", "materials": "materials/changed.jsonl"})


@pytest.mark.parametrize("verb", [{"optional_verb": "Swept"}, {"intransitive_verb": "dozed"}])
def test_test_families_that_reuse_a_development_verb_are_labelled(lab, verb):
    [frozen] = lab.freeze(rewritten(lab, lambda row: verb if row["family"] == "cabin" else {}))
    assert frozen.freeze["remarks"][0].endswith("development ones: cabin.")
    assert lab.run("changed")[0].labels == ["overlaps development"]


def test_spelled_out_prefixes_that_share_their_verbs_are_labelled(lab):
    lab.write("same.jsonl", [spelled_out("dev"), spelled_out("test")])
    lab.freeze(lab.entry("same", assay={"kind": "npz", "materials": "materials/same.jsonl"}))
    assert lab.run("same")[0].labels == ["overlaps development"]


@pytest.mark.parametrize(
    ("change", "labels"),
    [
        (lambda row: {key: row[key].rstrip(".") for key in ("main_completion", "object_completion")}, ["reused"]),
        (lambda row: {"actor": row["other_actor"].upper(), "other_actor": "visitor"}, ["reused"]),
        (lambda row: {"optional_verb": f"re{row['optional_verb']}", "noun_phrase": "the old boat"}, []),
    ],
    ids=["less a full stop", "other actors", "new sentences"],
)
def test_small_changes_do_not_make_seen_families_fresh(lab, change, labels):
    lab.freeze(lab.assay("first"))
    lab.run("first")
    lab.freeze(rewritten(lab, change))
    assert lab.run("changed")[0].labels == labels


def told(view):
    """The page's own words, without the names of measures and the entry's file."""
    text = document(story(view, NpzTeller())).partition("## The frozen text")[0]
    return re.sub("`.*?`", "", text)


def test_a_page_speaks_of_the_noun_and_the_comma_only_where_the_materials_are_known_to_have_them(lab):
    lab.write("other.jsonl", [spelled_out("dev"), spelled_out("test")])
    [frozen] = lab.freeze(lab.entry("other", assay={"kind": "npz", "materials": "materials/other.jsonl"}))
    for view in (frozen, *lab.run("other")):
        assert re.findall(r"\b(?:noun|comma|intransitive)\b", told(view)) == []
    lab.freeze(lab.assay("shipped"))
    assert "A comma moves the noun" in told(lab.run("shipped")[0])


def test_the_released_page_gives_its_rule_and_selection_in_words_and_the_first_words_part():
    view = editledger.show("npz-gpt2", workspace=ROOT)
    text = told(view)
    assert "patch\\_interaction" not in text
    for words in ("largest mean effect", "by +3.29 nats", "first word accounts for +3.28", "no person has judged"):
        assert words in text


@pytest.mark.skipif(not SHARED.exists(), reason="needs the public files")
def test_gpt2s_surprisals_match_the_published_ones(tmp_path):
    with (SHARED / "sap/items_ClassicGP.gpt2.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["word_pos"] == row["disambPosition_0idx"]]
    engine = start_engine(locate(Base(model="openai-community/gpt2"), tmp_path), "float32", "cpu")
    words = [(row["Sentence"].split(), int(row["word_pos"])) for row in rows]
    continued = engine.tokens.continued([(" " + " ".join(each[:at]), " " + each[at]) for each, at in words])
    ours = [
        -scores.sum() for scores in engine.within_memory(lambda: log_probs(engine, Updates(engine, [{}]), continued))
    ]
    assert len(rows) == 144
    np.testing.assert_allclose(ours, [float(row["sum_surprisal"]) for row in rows], atol=1e-3)
