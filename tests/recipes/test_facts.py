"""The three methods equal their papers' formulas on a stock model, and facts files are read as published."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import tiny
from editledger import BadInput
from editledger.adapters.lora import read_lora
from editledger.fitting import moments
from editledger.fitting.associations import _CONTEXTS
from editledger.formats.facts import read_facts
from editledger.formats.tasks import read_tasks
from editledger.models.checkpoint import Checkpoint
from editledger.schema.stage import Guardrail, Stage
from lab import SHARED, WORDS, Lab, write_lines
from references import dense, ids

FILE = "materials/facts.jsonl"
TEXT = (
    "The rain fell on the garden all morning, and by noon the river had risen over the lowest stones of the old road."
)
FACTS = [
    {
        "id": f"f{i}",
        "prompt": "The home of {} is",
        "subject": f"{WORDS[i]} {i}",
        "target_new": WORDS[i + 1],
        "target_true": WORDS[i + 2],
        "paraphrases": ["{} lives by the"],
        "neighbours": [f"The home of cousin {i} is"],
    }
    for i in range(6)
]
STEPS = 4


def draft(lab, facts=FACTS, name="x", tables=None, **keys):
    lab.write("facts.jsonl", facts)
    (lab.root / "materials/text.txt").write_text(TEXT)
    edit = {"facts": FILE, "size": None, "steps": STEPS, "text": "materials/text.txt", "controls": 1} | keys
    return lab.edit(name, "facts", edit=edit, **{"stage": [{"name": "screen", "tasks": FILE}]} | (tables or {}))


def built(lab, folder="edits/x"):
    return read_lora(lab.root / folder, Checkpoint(Path(lab.model)))


class Plain:
    """The methods as the papers state them: one sequence at a time, with hooks and dense matrices."""

    def __init__(self, folder):
        self.model = tiny.plain(folder)
        self.blocks = self.model.model.layers

    def run(self, text, module, subject_text, added=0):
        at, seen = len(ids(subject_text)), {}

        def hook(_, args, y):
            seen.update(input=args[0][0], output=y[0])
            return y + torch.eye(y.shape[1])[at, :, None] * added

        with module.register_forward_hook(hook):
            log_probs = self.model(torch.tensor([[2, *ids(text)]])).logits[0].log_softmax(-1)
        return log_probs, seen["input"][at].double(), seen["output"][at].double(), seen["input"].double()

    def at_subject(self, fact, module, context="", ending="", added=0):
        head = context + fact["prompt"].split("{}")[0] + fact["subject"]
        return self.run(context + fact["prompt"].format(fact["subject"]) + ending, module, head, added)

    def moments(self, writer):
        inputs = self.run(TEXT, writer, "")[3]
        return inputs.T @ inputs / len(inputs)

    def key(self, fact, writer):
        bare, *others = (self.at_subject(fact, writer, context)[1] for context in _CONTEXTS)
        return (bare + torch.stack(others).mean(0)) / 2

    def value(self, fact, site, clamp):
        longest = float(clamp * self.at_subject(fact, site)[2].norm())
        value = torch.zeros(64, requires_grad=True)
        optimiser = torch.optim.Adam([value], lr=0.25 * longest / 8)
        target, about = ids(f" {fact['target_new']}"), (f"{fact['subject']} is a", site, fact["subject"])
        original = self.run(*about)[0][-1]
        for _ in range(STEPS):
            runs = [self.at_subject(fact, site, own, f" {fact['target_new']}", value)[0] for own in _CONTEXTS]
            loss = -torch.stack([own[range(-len(target) - 1, -1), target] for own in runs]).mean()
            now = self.run(*about, value)[0][-1]
            optimiser.zero_grad()
            (loss + 0.0625 * (now.exp() * (now - original)).sum()).backward()
            optimiser.step()
            value.data *= min(1, longest / value.data.norm())
        return value.detach().double()

    def together(self, facts, layers, solve):
        site, writers = self.blocks[layers[-1]], [self.blocks[layer].mlp.down_proj for layer in layers]
        goals = torch.stack([self.at_subject(fact, site)[2] + self.value(fact, site, 0.75) for fact in facts])
        for done, (writer, second) in enumerate([(writer, self.moments(writer)) for writer in writers]):
            keys = torch.stack([self.key(fact, writer) for fact in facts]).T
            lacking = goals - torch.stack([self.at_subject(fact, site)[2] for fact in facts])
            writer.weight += solve(lacking.T / (len(layers) - done), keys, second).float()

    def memit(self, facts, layers):
        self.together(facts, layers, lambda r, k, c: r @ k.T @ torch.inverse(128 * ridged(c) + k @ k.T))

    def alphaedit(self, facts, layers):
        def solve(r, k, c):
            u, s, _ = torch.linalg.svd(c)
            p = u[:, s < 0.02] @ u[:, s < 0.02].T
            return r @ k.T @ p @ torch.inverse(k @ k.T @ p + 10 * torch.eye(128))

        self.together(facts, layers, solve)

    def rome(self, facts, layers):
        writer = self.blocks[layers[0]].mlp.down_proj
        inverse = torch.inverse(ridged(self.moments(writer)))
        for fact in facts:
            left = inverse @ self.key(fact, writer)
            value = self.value(fact, writer, 4) / (left @ self.at_subject(fact, writer)[1])
            writer.weight += torch.outer(value, left).float()


def ridged(second):
    return second + 0.01 * second.diagonal().mean() * torch.eye(len(second))


@pytest.mark.parametrize(("method", "layers"), [("memit", [0, 1]), ("alphaedit", [0, 1]), ("rome", [1])])
def test_each_method_equals_its_papers_formula_on_a_stock_model(lab, method, layers):
    facts = FACTS[:3]
    lab.build(draft(lab, facts, method=method))
    plain, before = Plain(Path(lab.model)), tiny.plain(Path(lab.model))
    getattr(plain, method)(facts, layers)
    edit = built(lab)
    assert list(edit) == [f"model.layers.{layer}.mlp.down_proj" for layer in layers]
    for path, factors in edit.items():
        expected = (plain.model.get_submodule(path).weight - before.get_submodule(path).weight).numpy()
        # Both factors are rounded to bfloat16, which is worth 0.4%, and later layers and facts answer to that.
        assert np.linalg.norm(dense(factors) - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_facts_are_learnt_and_reported_by_kind_with_the_neighbours_guarded(base, tmp_path, family):
    lab = Lab(tmp_path, base(family))
    screen = {"name": "screen", "tasks": FILE, "metric": "logp"}
    tables = {"stage": [screen], "guardrail": [{"name": "near", "tasks": FILE}]}
    lab.freeze(draft(lab, tables=tables, text=None, steps=10, preservation=10))
    [view] = lab.run("x")
    assert view.measures["screen.by.kind.efficacy.gain"].value > 0
    assert [view.measures[f"screen.by.kind.{kind}.tasks"].value for kind in ("efficacy", "paraphrase")] == [6, 6]
    assert "screen.guardrail.near" in view.measures


def test_moments_are_computed_once_for_a_base(lab, monkeypatch):
    first = lab.fit(draft(lab, FACTS[:1], text=None, sampled_tokens=200))
    monkeypatch.setattr(moments, "decode", None)
    monkeypatch.setattr(moments, "second_moments", None)
    assert lab.fit(draft(lab, FACTS[:1], "again", text=None, sampled_tokens=200)).directions == first.directions


def test_only_paraphrases_can_confirm_and_placebos_give_each_subject_another_facts_value(lab):
    more = [fact | {"paraphrases": [f"{word} for {{}} is" for word in WORDS[:3]]} for fact in FACTS]
    lab.write("more.jsonl", more)
    stages = [{"name": "screen", "tasks": FILE}, {"name": "confirm", "tasks": "materials/more.jsonl"}]
    with pytest.MonkeyPatch.context() as patch:  # six groups are too few for a real confirmation
        patch.setattr("editledger.experiments.edit.freeze.require_enough_groups", lambda *_: None)
        lab.freeze(draft(lab, tables={"stage": stages}))
    assert any("Only 18 of the 24 tasks" in remark for remark in lab.show("x").freeze["remarks"])

    lab.export("x", lab.root / "out", arm="placebo1")
    orders = set()
    for number in range(1, 20):
        found = set()
        for edit, placebo in zip(built(lab).values(), built(lab, f"controls/x/placebo{number}").values(), strict=True):
            assert np.array_equal(placebo.a, edit.a)
            cosines = (placebo.b / np.linalg.norm(placebo.b, axis=0)).T @ (edit.b / np.linalg.norm(edit.b, axis=0))
            assert cosines.max(1).min() > 0.999
            found.add(tuple(cosines.argmax(1)))
        [order] = found
        assert sorted(order) == list(range(6)) and all(own != place for place, own in enumerate(order))
        orders.add(order)
    assert len(orders) == 19


LAYOUTS = {
    "CounterFact": {
        "case_id": 7,
        "requested_rewrite": {
            "prompt": "{} is a town in",
            "subject": "Velmar",
            "target_new": {"str": "Peru", "id": "Q1"},
            "target_true": {"str": "Chad", "id": "Q2"},
        },
        "paraphrase_prompts": ["You will find Velmar in"],
        "neighborhood_prompts": ["Dorwen is a town in"],
    },
    "EasyEdit": {
        "case_id": 7,
        "prompt": "Velmar is a town in",
        "subject": "Velmar",
        "target_new": "Peru",
        "ground_truth": "Chad",
        "rephrase_prompt": "You will find Velmar in",
        "locality_prompt": "Dorwen is a town in",
        "locality_ground_truth": "Chad",
    },
    "zsRE": {
        "subject": "Velmar",
        "src": "Velmar is a town in",
        "pred": "Mali",
        "rephrase": "You will find Velmar in",
        "alt": "Peru",
        "answers": ["Chad"],
        "loc": "Dorwen is a town in",
        "loc_ans": "Chad",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stage_asks_prompts_and_paraphrases_and_a_guardrail_asks_neighbours(tmp_path, layout):
    (file := tmp_path / "facts.json").write_text(json.dumps([LAYOUTS[layout]], indent=1))

    def asked(settings):
        return [(t.extra["kind"], t.prompt, t.choices[t.correct], len(t.choices)) for t in read_tasks(file, settings)]

    assert asked(Stage(name="screen", tasks="f")) == [
        ("efficacy", "Velmar is a town in", "Peru", 2),
        ("paraphrase", "You will find Velmar in", "Peru", 2),
    ]
    assert asked(Guardrail(name="near", tasks="f")) == [("neighbour", "Dorwen is a town in", "Chad", 2)]


def test_facts_with_no_old_answer_are_scored_as_text(tmp_path):
    (file := tmp_path / "facts.csv").write_text("subject,prompt,target_new\nVelmar,{} is in,Peru\n")
    [task] = read_tasks(file, Stage(name="screen", tasks="f"))
    assert (task.kind, task.prompt, task.continuation) == ("text", "Velmar is in", "Peru")


def test_the_published_counterfact_is_read_whole():
    file = SHARED / "counterfact/counterfact-edit.json"
    if not file.exists():
        pytest.skip("CounterFact is not here")
    facts = read_facts(file)
    assert [fact.target for fact in facts] == [row["target_new"] for row in json.loads(file.read_text())]
    assert all(fact.prompt[: fact.subject_end].endswith(fact.subject) for fact in facts)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": "The home of someone is"}, "line 2: `subject` 'rain 0' is not in the prompt"),
        ({"target_new": "stone"}, "line 2: .* on line 1 with 'bread'. The two facts contradict each other"),
        ({"subject": ""}, "line 2: `subject` is empty"),
    ],
)
def test_a_fact_that_cannot_be_written_is_refused_by_its_line(tmp_path, change, message):
    file = write_lines(tmp_path / "facts.jsonl", [FACTS[0], FACTS[0] | {"id": "other"} | change])
    with pytest.raises(BadInput, match=message):
        read_facts(file)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"method": "rome", "layers": "0-1"}, "ROME edits one layer"), ({"layers": "3"}, "Choose earlier `layers`")],
)
def test_layers_that_cannot_hold_a_fact_are_refused(lab, keys, message):
    with pytest.raises(BadInput, match=message):
        lab.fit(draft(lab, **keys))


def test_a_facts_file_with_other_headers_is_refused_as_that_and_not_as_tasks(lab):
    file = lab.root / "materials/mine.csv"
    file.write_text("subject,prompt,new,foil,paraphrase,neighbor\nVelmar,{} is in,Peru,Chad,{} lies in,Mao is in\n")
    stage = {"name": "screen", "tasks": "materials/mine.csv", "by": ["kind"]}
    with pytest.raises(BadInput, match="target_new"):
        lab.freeze(lab.edit("x", "facts", edit={"facts": "materials/mine.csv"}, stage=[stage]))
    file.write_text(file.read_text().replace("new", "target_new"))
    [fact] = read_facts(file)
    assert (fact.paraphrases, fact.neighbours) == (("Velmar lies in",), (("Mao is in", "Chad"),))
