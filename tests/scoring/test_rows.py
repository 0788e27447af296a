"""From tasks to a run's rows: what the freeze refuses, and what each row says."""

import numpy as np
import pytest
from pydantic import ValidationError

import tiny
from editledger.errors import BadInput
from editledger.execution.base_cache import BaseCache
from editledger.execution.local import Local
from editledger.execution.outcomes import behaviours_of, check_tasks, run_shard
from editledger.execution.trial import Trial
from editledger.formats.tasks import Task
from editledger.schema.base import Base
from editledger.schema.protocol import Protocol
from editledger.schema.server import Server
from editledger.schema.stage import Stage
from editledger.scoring import scorers

ARMS = ["reference", "edit"]
SKY = Task(id="sky", prompt="Sky colour?", answers=("blue",), extra={"hint": 1})


def stage(**settings):
    return Stage(name="screen", tasks="t.jsonl", **settings)


@pytest.fixture(scope="module")
def local(base):
    folder = base("llama")
    return Local(BaseCache(folder, "cpu").engine(Base(model=str(folder))), {}, {"reference": {}})


class Scripted:
    """A backend whose arms all give one reply."""

    def __init__(self, tokens, reply):
        self.tokens, self.reply = tokens, tokens.encode([reply])[0]

    def generate(self, arms, requests, temperature):
        return [[self.reply for _ in arms] for _ in requests]


def rows(backend, tasks, arms=ARMS, source=None, protocol=None, **settings):
    trial = Trial(stage(**settings), {}, {}, protocol or Protocol(), source and source.encode())
    return run_shard(backend, trial, tasks, arms)


def own(local, body, **more):
    source = f"import sys, numpy\ndef score(task, reply):\n    {body}"
    return rows(Scripted(local.tokens, "blue<eos>"), [SKY], source=source, scorer="s.py:score", **more)


@pytest.mark.parametrize(
    ("scorer", "reply", "solved", "why"),
    [
        ("contains", "blue<eos>", 1, None),
        ("contains", "blue and", 1, None),
        ("contains", "red<eos>", 0, "wrong"),
        ("contains", "<think>blue", 0, "over budget"),
        ("closed-contains", "blue and", 0, "over budget"),
    ],
)
def test_an_unsolved_row_says_why(local, scorer, reply, solved, why):
    row, _ = rows(Scripted(local.tokens, reply), [SKY], scorer=scorer)
    assert (row["solved"], row.get("unsolved")) == (solved, why)
    assert sorted(row["behaviours"]) == sorted(behaviours_of(stage(), [SKY]))


def test_a_reply_that_cannot_be_marked_in_time_is_an_error(local, monkeypatch):
    monkeypatch.setattr(scorers, "PATTERN_SECONDS", 0.05)
    task = Task(prompt="Go", answers=("^(a|aa)+$",))
    row, _ = rows(Scripted(local.tokens, "a" * 60 + "b<eos>"), [task], scorer="matches")
    assert (row["solved"], row["unsolved"]) == (0, "error")


def test_a_reply_to_a_prompt_that_opened_the_thought_must_close_it(local):
    task = Task(prompt="Sky colour? <think>\n", answers=("blue",))
    assert rows(Scripted(local.tokens, "blue"), [task], chat=False)[0]["solved"] == 0


def test_tasks_judged_by_a_behaviour_need_no_answers(local):
    tasks = [Task(id="a", prompt="Go")]
    check_tasks(stage(), tasks, judged_by="tokens")
    row, _ = rows(Scripted(local.tokens, "on<eos>"), tasks)
    assert not {"solved", "unsolved"} & set(row)
    assert sorted(row["behaviours"]) == sorted(behaviours_of(stage(), tasks)) == ["cap_hit", "closed", "tokens"]
    with pytest.raises(BadInput, match=r"Task a in t\.jsonl has no `answers`"):
        check_tasks(stage(), [SKY, *tasks], judged_by="tokens")


def stock_log_probs(base, context, text):
    ids = [2, *tiny.tokenizer().encode(context + text)]
    scores = tiny.plain_log_probs(tiny.plain(base("llama")), ids)
    return [scores[i - 1, ids[i]].item() for i in range(1 + len(tiny.tokenizer().encode(context)), len(ids))]


def test_a_text_s_loss_is_what_stock_transformers_gives(local, base):
    tasks = [Task(id="a", continuation="The rain fell."), Task(id="b", prompt="It is", continuation="late")]
    expected = [stock_log_probs(base, "", "The rain fell."), stock_log_probs(base, "It is", " late")]
    for row, scores in zip(rows(local, tasks, ["reference"]), expected, strict=True):
        assert "solved" not in row and list(row["behaviours"]) == behaviours_of(stage(), tasks)
        wanted = {"logp": sum(scores), "loss": -np.mean(scores), "tokens": len(scores)}
        assert row["behaviours"] == pytest.approx(wanted, abs=1e-4)


def test_a_choice_with_a_continuation_is_judged_by_the_continuation_alone(local, base):
    task = Task(prompt="Then ", choices=("rain", "the river"), correct=1, continuation=" fell.")
    [row] = rows(local, [task], ["reference"])
    wrong, right = (sum(stock_log_probs(base, f"Then {choice}", " fell.")) for choice in task.choices)
    assert row["behaviours"] == pytest.approx({"margin": right - wrong, "logp": right}, abs=1e-4)


def test_no_arm_sees_a_scorer_s_changes_to_the_task(local):
    assert [row["solved"] for row in own(local, "return task.extra.pop('hint', 0)")] == [1, 1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return {'solved': 1, 'tokens': 3}", "'tokens', which is measured already"),
        ("return {'solved': 1, 'closed': 0}", "'closed', which is measured already"),
        ("return {'solved': 1, 'vowels': 0}", "'vowels', which is measured already"),
        ("sys.exit()", "s.py, line 3: SystemExit"),
        ("return numpy.ones(2)", "the scorer returned array"),
        ("return {'solved': 1, 'size': 1e308}", "the scorer returned"),
        ("return {'solved': 1, 'size': float('nan')}", "the scorer returned"),
    ],
)
def test_a_faulty_scorer_is_named(local, body, message):
    with pytest.raises(BadInput, match=message):
        own(local, body, protocol=Protocol(count={"vowels": {"pattern": "[aeiou]"}}))


@pytest.mark.parametrize("name", ["solved", "tokens", "margin"])
def test_a_protocol_count_cannot_replace_a_built_in_measure(name):
    with pytest.raises(ValidationError, match=f"'{name}' is measured already"):
        Protocol(count={name: {"pattern": "a"}})


ASKED = {"role": "user", "content": "Sky colour?"}


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (SKY, {"scorer": "number"}, "'blue' has no number"),
        (SKY, {"scorer": "letter"}, "not the letter of an option"),
        (Task(prompt="(A) x (B) y", answers=("C",)), {"scorer": "letter"}, "not the letter of an option"),
        (Task(prompt="Go", answers=("(",)), {"scorer": "matches"}, "no regular expression"),
        (Task(prompt="Go"), {}, "has no `answers`"),
        (Task(prompt="Go", answers=("one two three",)), {"max_tokens": 2}, "has 3 words"),
        (Task(messages=(ASKED, {"role": "assistant", "content": "blue"}), answers=("blue",)), {}, "shown its reply"),
        (Task(messages=({"role": "user", "content": "", "value": "Hi"},), answers=("x",)), {}, "Rename its `value`"),
        (Task(continuation="Rain."), {}, 'metric = "loss"'),
        (Task(continuation="Rain."), {"server": Server(kind="llama.cpp")}, "cannot run the text tasks"),
    ],
)
def test_the_freeze_refuses_tasks_that_no_reply_could_solve(task, settings, message):
    with pytest.raises(BadInput, match=message):
        check_tasks(stage(**settings), [task])
