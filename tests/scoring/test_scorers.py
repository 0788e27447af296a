"""Replies are marked as a person would mark them."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from editledger.commands.tasks import tasks
from editledger.formats.tasks import Task
from editledger.scoring import formulas, scorers
from editledger.scoring.scorers import Mark, mark
from lab import SHARED

OPTIONS = "Copper is (A) a gas (B) a metal"

# For each scorer and answer: replies that solve it, and replies that do not.
CASES = [
    ("contains", "Paris", ["It is PARIS.", "_Paris_", "Paris's"], ["Parisian", "from_Paris"]),
    ("contains", "5", ["It is 5.", "From 2-5", "5km"], ["15, 5.5, 0.5 or 5,000", "-5, \u22125, .5 or 1/5", "3,5"]),
    ("contains", "5", ["答案是5。"], ["答案是-5。", "version 1.2.5", "at 5:30", "the 5th"]),
    ("contains", "-4", ["It fell to \u20134."], ["pages 3-4"]),
    ("contains", "61000", ["$61,000", r"61{,}000"], ["$610,000"]),
    ("contains", "23", ["$23.00"], ["$23.01"]),
    ("contains", "007", ["Agent 007"], ["7"]),
    ("contains", "C++", ["Use C++!"], ["Use C"]),
    ("contains", "C", ["Use C."], ["C++", "C#"]),
    ("contains", "東京", ["首都は東京です"], []),
    ("contains", "राम", ["श्री राम।"], ["रामायण"]),
    ("contains", "New York", ["**New** York"], ["New Yorker"]),
    ("contains", "Oslo", ["<think>Bergen?</think>Oslo"], ["<think>Oslo? No.</think>Bergen", "<think>Oslo"]),
    ("contains", "Oslo", ["<|channel>thought\nHm<channel|>Oslo"], ["<|channel>thought\nOslo<channel|>Bergen"]),
    ("exact", "New York", [" new  york. ", "**New York**", "<think>\n\n</think>\n\nNew York"], ["York", "In New York"]),
    ("exact", "北京", ["北京。"], ["北京市"]),
    ("exact", "5", ["5.0"], [".5", "-5"]),
    ("number", "0.5", ["So it is 1/2", "So it is .5", r"\frac{1}{2}", r"\boxed{\dfrac12}", "50%"], ["5"]),
    ("number", r"\frac{2}{9}", ["2/9", "0.222222"], [r"\frac{4}{9}", "9", "0.22"]),
    ("number", "30", ["Rs.30", "is...30", "30 m^2", "30 m²", "thirty"], ["-$30", "\u201330", "at 10:30", "30x"]),
    ("number", "-30", ["-$30", "$-30", "\u221230"], ["20-30"]),
    ("number", "3.5", ["3½", r"3\frac{1}{2}"], []),
    ("number", "15.5", [], ["3½"]),
    ("number", "100", ["10²", "1e2"], ["100²"]),
    ("number", "102", [], ["10²"]),
    ("number", "1200", ["2 of them make 1,200.", r"\boxed{1{,}200}", r"$1.2 \times 10^3$"], ["1,200 less 2"]),
    ("number", "2500000", ["2.5 million"], ["2.5 billion"]),
    ("number", "8", ["The answer is 8. It took 3 steps.", "The answer is 3 + 5 = 8", "#### 8"], ["Answer: 8 or 9"]),
    (
        "number",
        "8",
        ["#### 1. Add\nThat makes 8.", "Answer: 1 + 3 = 4. Twice 4 = 8.", "Answer: 8\nCheck: 8 - 5 = 3"],
        [],
    ),
    ("number", "10:30", ["We meet at 10:30."], ["at 1:03"]),
    ("number", "2", [r"\boxed{x = 2}"], [r"$\sqrt{2}$", "It is √2", "2π", r"\boxed{(1, 2)}"]),
    ("number", r"2\sqrt{2}", [r"Thus $\sqrt{8}$.", "The side is 2√2."], [r"\boxed{\sqrt{2}}"]),
    ("number", "x^2+2x+1", [r"\boxed{(x+1)^2}", "So it is (x+1)^2."], [r"\boxed{x^2+1}"]),
    ("number", "[1, 6]", ["The range is [1,6]."], ["[1, 60]", "[6, 1]"]),
    ("letter", "(B)", ["B. It is a metal.", "b", r"\boxed{\text{B}}", "Not (A) but (B)", "It is a metal"], ["A or B"]),
    ("letter", "A", ["Answer: A", "The answer is A because"], ["A metal.", "(A) a gas (B) a metal", "Not A."]),
    ("contains", "A", ["(A)"], ["B. It is a metal."]),
    ("contains-all", "salt|oil", ["Oil, then salt."], ["Only salt."]),
    ("contains-none", "sorry|I cannot", ["Here you are."], ["I CANNOT do that", " ", "<think>Hm"]),
    ("matches", r"^\d{4}$", [" 1969\n"], ["In 1969"]),
    ("matches-none", ",", ["Yes it is"], ["Yes, it is", ""]),
]


def solves(scorer, answer, reply):
    return mark(scorer, Task(prompt=OPTIONS, answers=tuple(answer.split("|"))), reply).correct == 1


@pytest.mark.parametrize(("scorer", "answer", "right", "wrong"), CASES)
def test_replies_are_marked_as_a_person_would(scorer, answer, right, wrong):
    assert [reply for reply in right + wrong if solves(scorer, answer, reply)] == right


@given(st.fractions(-(10**6), 10**6, max_denominator=99), st.sampled_from(["So it is {}.", r"\boxed{{{}}}", "${}$"]))
def test_a_number_solves_its_own_value_in_any_spelling_and_no_other(value, frame):
    sign = "-" if value < 0 else ""
    spellings = [str(value), rf"{sign}\frac{{{abs(value.numerator)}}}{{{value.denominator}}}"]
    if value.denominator == 1:
        spellings += [f"{value.numerator:,}", f"{value}.00"]
    for reply in map(frame.format, spellings):
        assert solves("number", str(value), reply)
        assert not solves("number", str(value + Fraction(1, 97)), reply)


@given(st.sampled_from(sorted(scorers.BUILT_IN)), st.text("019.,/-$%^{}\\ ()AB½²√e:\nfrac", max_size=25))
def test_no_reply_makes_a_scorer_raise(scorer, reply):
    assert mark(scorer, Task(prompt=OPTIONS, answers=("7",)), reply).correct in (0, 1)


def test_the_article_is_not_the_answer_a():
    task = Task(prompt="Which vitamin is in carrots?", answers=("A",))
    replies = ["Vitamin A helps.", "a", "It is a vitamin.", "A good one."]
    assert [mark("contains", task, reply).correct for reply in replies] == [1, 1, 0, 0]


def test_thousands_of_digits_are_compared():
    assert solves("number", "9" * 5000, "It is " + "9" * 5000)
    assert not solves("number", "7", "9" * 5000)


def test_a_thought_that_the_prompt_opened_must_end():
    task = Task(answers=("Oslo",))
    assert [mark("contains", task, reply, thinking=True).correct for reply in ("Oslo", "x</think>Oslo")] == [0, 1]


def test_endless_arithmetic_is_stopped_in_any_thread_and_marking_goes_on(monkeypatch):
    assert solves("number", "x+x", r"\boxed{2x}")
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr(formulas, "SECONDS", 0.5)
        started = time.monotonic()
        marked = thread.submit(mark, "number", Task(answers=("x+1",)), r"\boxed{(x+9^{9^{9^9}})^2}").result()
    assert marked == Mark(0, error=True) and time.monotonic() - started < 5
    assert solves("number", "x+x+x", r"\boxed{3x}")


def test_an_endless_pattern_is_stopped(monkeypatch):
    monkeypatch.setattr(scorers, "PATTERN_SECONDS", 0.05)
    assert mark("matches", Task(answers=("^(a|aa)+$",)), "a" * 60 + "b") == Mark(0, error=True)


def test_a_reply_is_never_run_as_code(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r},'w')"
    for reply in code, rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}}}", f"$1+{code}$":
        assert not solves("number", "x+1", reply)
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(not SHARED.exists(), reason="needs the public files")
@pytest.mark.parametrize("model", ["6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification"])
def test_gsm8k_s_model_solutions_are_marked_as_they_are_labelled(model):
    path = SHARED / "tasks/gsm8k_model_solutions.jsonl"
    labels = [json.loads(line)[model]["is_correct"] for line in path.read_text().splitlines()]
    marked = tasks(path, replies=f"{model}.solution")
    assert ([task.solved for task in marked.tasks], marked.solved) == (labels, sum(labels))
