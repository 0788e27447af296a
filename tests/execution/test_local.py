"""Stages that run locally: replies, scorers, choices, batches and replicates."""

import pytest
from peft import PeftModel

import tiny
from editledger import BadInput
from editledger.engine.walk import Walk
from lab import CONFIRM, SCREEN, questions
from recorded import by_arm, rows_of
from references import chat, greedy


def test_each_arms_reply_is_stock_pefts_and_its_behaviours_are_kept(lab, base):
    lab.freeze(lab.edit("x", edit={"size": 0.1}, stage=[SCREEN | {"behaviours": {"vowels": "sum"}}]))
    [view] = lab.run("x")
    rows = rows_of(lab, view)
    assert sorted(by_arm(rows)) == ["control1", "control2", "control3", "edit", "reference", "reference2"]
    for arm, folder in (("reference2", None), ("edit", "edits/x"), ("control3", "controls/x/3")):
        model = (
            PeftModel.from_pretrained(tiny.plain(base("llama")), lab.root / folder)
            if folder
            else tiny.plain(base("llama"))
        )
        replies = [greedy(model, chat(task["prompt"]), 6) for task in questions("s", 12)]
        texts = [tiny.tokenizer().decode([token for token in reply if token != 1]) for reply in replies]
        assert by_arm(rows)[arm] == texts
        assert view.measures[f"screen.{arm}.closed"].value == sum(reply[-1] == 1 for reply in replies)
        assert view.measures[f"screen.{arm}.tokens"].value == pytest.approx(sum(map(len, replies)) / 12)
        assert view.measures[f"screen.{arm}.vowels"].value == sum(
            letter in "aeiou" for text in texts for letter in text
        )
    assert by_arm(rows)["edit"] != by_arm(rows)["reference"]


def test_a_zero_edit_scores_exactly_as_the_references_which_both_really_run(lab, monkeypatch):
    lab.freeze(lab.edit("x", edit={"size": 0}, stage=[SCREEN | {"shard_size": 12}]))
    real, from_scratch = Walk.advance, []
    monkeypatch.setattr(
        Walk,
        "advance",
        lambda w, s, stop, *a, **k: (
            from_scratch.append(not s.layer and bool(k.get("sink"))) or real(w, s, stop, *a, **k)
        ),
    )
    [view] = lab.run("x")
    assert len({tuple(replies) for replies in by_arm(rows_of(lab, view)).values()}) == 1
    assert (view.measures["screen.gain"].value, view.verdict) == (0, "no-gain")
    assert sum(from_scratch) == 2  # the prefills of the shared trunk and of the second reference


def test_sampled_arms_record_their_seeds_and_a_replicate_stands_beside_the_stage(lab):
    lab.freeze(lab.edit("x", stage=[SCREEN | {"temperature": 1.0, "samples": 2}]))
    [first] = lab.run("x")
    assert len({row["seed"] for row in rows_of(lab, first)}) == 12 * 6 * 2
    with pytest.raises(BadInput, match="cannot be run again for a better draw"):
        lab.run("x", stage="screen")
    [again] = lab.run("x", replicate=True)
    assert [run.replicate for run in again.runs] == [False, True]
    assert (again.measures, again.verdict) == (first.measures, first.verdict)
    assert by_arm(rows_of(lab, again))["edit"] != by_arm(rows_of(lab, first))["edit"]
    assert lab.verify().ok


def test_entries_in_one_batch_share_references_and_nothing_else(lab):
    names = [
        lab.edit("small", edit={"size": 0.05}),
        lab.edit("large", "keyed-write", edit={"size": 0.2, "layers": "2-3"}),
    ]
    lab.freeze([*names, lab.edit("alone", "keyed-write", edit={"size": 0.2, "layers": "2-3"})])
    lab.freeze(lab.edit("longer", stage=[SCREEN | {"max_tokens": 7}]))
    with pytest.raises(BadInput, match="differ in their max_tokens"):
        lab.run(["small", "longer"])
    assert lab.dry_run(names)[0].arms == 10
    (small, large), [alone], [longer] = lab.run(names), lab.run("alone"), lab.run("longer")
    assert small.runs[0].batch == large.runs[0].batch != alone.runs[0].batch
    small, large, alone, longer = (by_arm(rows_of(lab, view)) for view in (small, large, alone, longer))
    assert large == alone
    assert small["reference"] == large["reference"] != longer["reference"]
    assert small["edit"] != large["edit"]


def test_an_authors_scorer_decides_and_a_confirmation_stops_between_shards(lab, base):
    """The scorer fails whatever the unedited base would say, so any change gains and no direction is special."""
    stages = [stage | {"scorer": "scorer.py:score", "max_tokens": 3} for stage in (SCREEN, CONFIRM)]
    model, tasks = tiny.plain(base("llama")), questions("s", 12) + questions("c", 200)
    usual = {
        task["id"]: tiny.tokenizer().decode([t for t in greedy(model, chat(task["prompt"]), 3) if t != 1])
        for task in tasks
    }
    names = [lab.edit(name, edit={"size": 0.25, "control_seed": seed}, stage=stages) for seed, name in enumerate("xy")]
    for name in names:
        body = f"def score(task, reply):\n    return {{'solved': reply != {usual!r}[task.id], 'letters': len(reply)}}\n"
        (lab.root / "ledger" / name / "scorer.py").write_text(body)
    lab.freeze(names)
    assert [view.verdict for view in lab.run(names)] == ["advances"] * 2
    view, _ = lab.run(names)
    assert view.verdict == "not-specific"
    assert view.measures["confirm.tasks"].value == 20 == len(by_arm(rows_of(lab, view))["reference"])
    assert "one-sided 0.025" in view.runs[1].rule
    assert "confirm.control3.letters" in view.measures
    assert lab.verify().ok


def test_choices_are_ranked_by_summed_log_probability(lab, base):
    tasks = [
        {"id": str(i), "prompt": f"The {w}", "choices": [" rose high.", " fell.", " ran"], "correct": i % 3}
        for i, w in enumerate("abcdef")
    ]
    lab.write("screen.jsonl", tasks)
    lab.freeze(lab.edit("x"))
    rows, model = (
        rows_of(lab, lab.run("x")[0]),
        PeftModel.from_pretrained(tiny.plain(base("llama")), lab.root / "edits/x"),
    )
    for task, ours, solved in zip(
        tasks, by_arm(rows, "log_probs")["edit"], by_arm(rows, "solved")["edit"], strict=True
    ):
        start, sums = 1 + len(tiny.tokenizer().encode(task["prompt"])), []
        for choice in task["choices"]:
            tokens = [2, *tiny.tokenizer().encode(task["prompt"] + choice)]
            sums.append(
                float(tiny.plain_log_probs(model, tokens)[range(start - 1, len(tokens) - 1), tokens[start:]].sum())
            )
        assert ours == pytest.approx(sums, abs=1e-4)
        assert solved == (sums.index(max(sums)) == task["correct"])


def test_a_task_that_could_never_be_solved_is_refused_at_the_freeze(lab):
    lab.write("screen.jsonl", [{"id": "q", "prompt": "Why?"}])
    with pytest.raises(BadInput, match=r"Task q in materials/screen.jsonl has no `answers`"):
        lab.freeze(lab.edit("x"))


def test_a_prompt_or_a_scorer_that_would_stop_the_run_is_refused_at_the_freeze(lab):
    with pytest.raises(BadInput, match="positions, and the base has 32768"):
        lab.freeze(lab.edit("x", stage=[SCREEN | {"max_tokens": 40_000}]))
    (lab.root / "ledger/x/scorer.py").write_text("def scor(task, reply): ...")
    with pytest.raises(BadInput, match="has no function named score"):
        lab.freeze(lab.edit("x", stage=[SCREEN | {"scorer": "scorer.py:score"}]))


def test_repeating_a_command_leaves_its_finished_entries_be(lab):
    lab.freeze([lab.assay("a"), lab.assay("b"), lab.edit("huge", edit={"size": "48%"})])
    lab.run("a")
    assert [len(view.runs) for view in lab.run(["a", "b", "huge"])] == [1, 1, 1]
    with pytest.raises(BadInput, match="is finished"):
        lab.run(["a", "b"])
