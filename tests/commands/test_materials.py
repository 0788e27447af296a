"""The committed materials keep the promises of materials/README.md."""

import csv
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MATERIALS = ROOT / "materials"
SETS = ("fit", "screen", "confirm")
ARITHMETIC = ("addition", "subtraction", "multiplication", "division")
# A reply may hold any of these by chance, the single letters as the end of a contraction.
COMMON_WORDS = "a am an and as at be d he i in is it m may no of on one or s so t the to us was"


def tasks(kind, *names):
    paths = [MATERIALS / f"{kind}-{name}.jsonl" for name in names or SETS]
    return [json.loads(line) for path in paths for line in path.read_text(encoding="utf-8").splitlines()]


def table(name):
    with (MATERIALS / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_committed_files_equal_the_scripts_output(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools/materials/make.py", "--out", tmp_path], check=True)
    made = list(tmp_path.iterdir())
    assert len(made) == 10
    assert [path.name for path in made if path.read_bytes() != (MATERIALS / path.name).read_bytes()] == []


@pytest.mark.parametrize(("kind", "fit", "confirm"), [("questions", 240, 1200), ("clauses", 96, 600)])
def test_sizes(kind, fit, confirm):
    assert len(tasks(kind, "fit")) == fit
    assert len(tasks(kind, "screen")) == 120
    assert len(tasks(kind, "confirm")) >= confirm


@pytest.mark.parametrize("field", ["id", "prompt"])
def test_no_task_appears_twice(field):
    counts = Counter(row[field].casefold() for row in tasks("questions") + tasks("clauses"))
    assert [value for value, count in counts.items() if count > 1] == []


def test_no_topic_dominates():
    topics = Counter(row["topic"] for row in tasks("questions"))
    assert len(topics) >= 15
    assert max(topics.values()) <= 0.12 * topics.total()
    assert sum(topics[topic] for topic in ARITHMETIC) <= 0.15 * topics.total()


@pytest.mark.parametrize("name", SETS)
def test_each_set_has_the_same_topic_shares(name):
    whole = Counter(row["topic"] for row in tasks("questions"))
    part = Counter(row["topic"] for row in tasks("questions", name))
    # The confirm set takes up the rounding of both others.
    slack = 2 if name == "confirm" else 1
    for topic, count in whole.items():
        assert abs(part[topic] - count * part.total() / whole.total()) < slack, topic


def test_no_answer_is_in_its_question_or_a_common_word():
    for row in tasks("questions"):
        assert row["answers"], row
        for answer in row["answers"]:
            assert not re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", row["prompt"], re.IGNORECASE), row
            assert answer.casefold() not in COMMON_WORDS.split(), row


def test_arithmetic_is_right_and_asks_each_fact_once():
    facts = []
    for row in tasks("questions"):
        if row["topic"] in ARITHMETIC:
            a, b = map(int, re.findall(r"\d+", row["prompt"]))
            answer = int(row["answers"][0])
            assert answer == dict(zip(ARITHMETIC, (a + b, a - b, a * b, a / b), strict=True))[row["topic"]]
            facts.append(tuple(sorted((a, b, answer))))
    assert len(set(facts)) == len(facts)


def test_each_verb_is_in_one_place_only():
    verbs = [verb for name in SETS for verb in {row["group"] for row in tasks("clauses", name)}]
    assert len(verbs) >= 100
    for family in table("npz-families.csv"):
        verbs += [family["optional_verb"], family["intransitive_verb"]]
    assert len(set(verbs)) == len(verbs)


@pytest.mark.parametrize("name", SETS)
def test_comma_and_correct_index_are_balanced(name):
    rows = tasks("clauses", name)
    cells = Counter(("," in row["prompt"], row["correct"]) for row in rows)
    assert list(cells.values()) == [len(rows) / 4] * 4


def test_only_the_comma_decides_a_clause_task():
    by_prompt = {row["prompt"]: row for row in tasks("clauses")}
    for prompt, row in by_prompt.items():
        first, second = (sorted(choice.rstrip(".").split()) for choice in row["choices"])
        assert first == second
        starts_with_a_subject = row["choices"][row["correct"]].startswith((" the ", " a ", " my "))
        assert starts_with_a_subject == ("," not in prompt)
        assert row["choices"] == by_prompt[prompt.replace(",", "")]["choices"]


def test_npz_families():
    families = table("npz-families.csv")
    assert Counter(family["split"] for family in families) == {"dev": 6, "test": 6}
    assert len({family["family"] for family in families}) == 12
    for family in families:
        assert family["actor"] != family["other_actor"]
        place = family["object_completion"].split(",")[0]
        assert family["main_completion"] == f"was {place}."


def test_brevity_pairs_end_alike():
    pairs = table("brevity-pairs.csv")
    assert len({pair["id"] for pair in pairs}) == len(pairs) == 40
    for pair in pairs:
        assert pair["positive"] != pair["negative"]
        assert pair["positive"].split(". ")[1] == pair["negative"].split(". ")[1]


def test_ordinary_text_has_ten_paragraphs():
    text = (MATERIALS / "ordinary-text.txt").read_text(encoding="utf-8")
    assert len(text.split("\n\n")) == 10
    assert 800 <= len(text.split()) <= 1000
