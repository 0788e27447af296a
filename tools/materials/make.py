"""Write the question and clause sets in materials/ from the tables beside this script."""

import argparse
import csv
import hashlib
import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

HERE = Path(__file__).resolve().parent
MATERIALS = HERE.parents[1] / "materials"

# Whatever these leave goes to the confirm sets.
QUESTIONS = {"fit": 240, "screen": 120}
VERBS = {"fit": 12, "screen": 15}

ONES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"]
ONES += ["twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"]
TENS = ["", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]

Row = dict[str, Any]
T = TypeVar("T")


def sha256(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def shuffled(items: Iterable[T], salt: str) -> list[T]:
    """Order by hash, which, unlike `random`, no version of Python can change."""
    return sorted(items, key=lambda item: sha256(f"{salt}:{item}"))


def pick(items: Sequence[T], salt: str) -> T:
    return shuffled(items, salt)[0]


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def in_words(number: int) -> str:
    for size, name in ((1000, "thousand"), (100, "hundred")):
        if number >= size:
            count, rest = divmod(number, size)
            return f"{ONES[count]} {name}" + (f" {in_words(rest)}" if rest else "")
    if number < 20:
        return ONES[number]
    tens, ones = divmod(number, 10)
    return TENS[tens] + (f"-{ONES[ones]}" if ones else "")


def spellings(answer: str) -> list[str]:
    """The forms in which a reply may give an answer: several for a number, otherwise one."""
    if not answer.isdigit():
        return [answer]
    words = in_words(int(answer))
    forms = [answer, f"{int(answer):,}", words, words.replace("-", " ")]
    forms += [words.replace("hundred ", "hundred and "), re.sub("^one ", "a ", words)]
    return list(dict.fromkeys(forms))


def question(topic: str, subject: str, prompt: str, answers: Iterable[str]) -> Row:
    slug = re.sub("[^a-z0-9]+", "-", subject.lower().replace("'", "")).strip("-")
    forms = [form for answer in answers for form in spellings(answer)]
    return {"id": f"{topic}-{slug}", "prompt": prompt, "answers": forms, "topic": topic}


def fact_questions(templates: dict[str, list[str]]) -> Iterator[Row]:
    for topic, wordings in templates.items():
        for fact in read_table(HERE / "facts" / f"{topic}.csv"):
            subject = fact["subject"]
            prompt = pick(wordings, f"{topic}:{subject}").format(subject)
            yield question(topic, subject, prompt, fact["answers"].split("|"))


def arithmetic_questions() -> Iterator[Row]:
    """Ask each sum or product once, forward or backward: 3 + 4 and 7 - 4 are one fact."""

    def ask(topic: str, left: int, word: str, right: int, answer: int) -> Row:
        subject = f"{left} {word} {right}"
        return question(topic, subject, f"What is {subject}?", [str(answer)])

    def pairs(largest: int, salt: str) -> list[tuple[int, int]]:
        # From 2, as "one" turns up in replies by chance. Equal operands are left out, as the backward
        # question would hold its own answer.
        return shuffled(((a, b) for a in range(2, largest) for b in range(a + 1, largest + 1)), salt)

    for index, (a, b) in enumerate(pairs(20, "sums")[:150]):
        if index % 2:
            yield ask("subtraction", a + b, "minus", a, b)
        else:
            yield ask("addition", b, "plus", a, a + b)
    for index, (a, b) in enumerate(pairs(12, "products")):
        if index % 3:
            yield ask("multiplication", a, "times", b, a * b)
        else:
            yield ask("division", a * b, "divided by", a, b)


def quotas(sizes: dict[str, int], wanted: int) -> dict[str, int]:
    """Share `wanted` among topics in proportion to their sizes, by largest remainder."""
    total = sum(sizes.values())
    shares = {topic: size * wanted // total for topic, size in sizes.items()}
    by_remainder = sorted(sizes, key=lambda topic: (-(sizes[topic] * wanted % total), topic))
    for topic in by_remainder[: wanted - sum(shares.values())]:
        shares[topic] += 1
    return shares


def question_sets(templates: dict[str, list[str]]) -> dict[str, list[Row]]:
    rows: dict[str, Row] = {}
    for row in [*fact_questions(templates), *arithmetic_questions()]:
        if row["id"] in rows:
            raise ValueError(f"two facts have the id {row['id']}")
        rows[row["id"]] = row
    pools: dict[str, list[str]] = {}
    for key in shuffled(rows, "split"):
        pools.setdefault(rows[key]["topic"], []).append(key)
    sizes = {topic: len(pool) for topic, pool in pools.items()}
    sets = {
        name: [pools[topic].pop() for topic, count in quotas(sizes, wanted).items() for _ in range(count)]
        for name, wanted in QUESTIONS.items()
    }
    sets["confirm"] = [key for pool in pools.values() for key in pool]
    # Mixed, so that a run that stops early has still seen a fair sample of the topics.
    return {name: [rows[key] for key in shuffled(keys, "order")] for name, keys in sets.items()}


def clause_tasks(entry: dict[str, str], parts: dict[str, Any]) -> Iterator[Row]:
    """Four sentences for a verb, each with and without the comma.

    Both tasks of a pair offer the same choices, so a taste for either reading solves exactly half.
    """
    verb = entry["verb"]
    nouns = [entry["noun_phrase"], entry["other_noun_phrase"]]
    nouns += [f"{noun} {pick(parts['modifiers'], f'{verb}:{noun}')}" for noun in nouns]
    conjunctions = shuffled(parts["conjunctions"], verb)
    predicates = shuffled(parts["predicates"][entry["kind"]], verb)
    bystanders = shuffled(parts["bystanders"], verb)
    main_first = shuffled(range(len(nouns)), verb)[: len(nouns) // 2]
    for index, noun in enumerate(nouns):
        as_subject = f" {predicates[index]} and {bystanders[index]}."
        as_object = f" {bystanders[index]} and {predicates[index]}."
        choices = [as_subject, as_object] if index in main_first else [as_object, as_subject]
        for label, comma, right in (("comma", ",", as_subject), ("bare", "", as_object)):
            yield {
                "id": f"{verb}-{index + 1}-{label}",
                "prompt": f"{conjunctions[index]} the {entry['actor']} {verb}{comma} {noun}",
                "choices": choices,
                "correct": choices.index(right),
                "group": verb,
                "kind": "comma" if comma else "no comma",
            }


def clause_sets(parts: dict[str, Any]) -> dict[str, list[Row]]:
    entries = {entry["verb"]: entry for entry in read_table(HERE / "verbs.csv")}
    pool = shuffled(entries, "verbs")
    sets = {name: [pool.pop() for _ in range(wanted)] for name, wanted in VERBS.items()}
    sets["confirm"] = pool
    return {
        name: [task for verb in verbs for task in clause_tasks(entries[verb], parts)] for name, verbs in sets.items()
    }


def second_screen(pool: list[Row], count: int) -> list[Row]:
    """The groups that a confirmation under seed 0 draws last, and that no shipped one has reached."""
    groups = sorted({row.get("group", row["id"]) for row in pool}, key=lambda name: sha256(f"0 {name}"))
    return [row for row in pool if row.get("group", row["id"]) in groups[-count:]]


def agreement_tasks(parts: dict[str, Any]) -> Iterator[Row]:
    """A subject, a noun of the other number after it, and the two forms of a verb."""
    for noun in parts["subjects"]:
        for place in shuffled(parts["places"], noun)[:4]:
            singular, plural = pick(parts["verbs"], f"{noun}:{place}")
            for number, (subject, other) in enumerate([(noun, f"{place}s"), (f"{noun}s", place)]):
                yield {
                    "id": f"agreement-{subject}-{other}",
                    "prompt": f"The {subject} near the {other}",
                    "choices": [f" {singular}", f" {plural}"],
                    "correct": number,
                }


def two_part_questions(pool: list[Row]) -> Iterator[Row]:
    """Two capitals in one prompt, so that a reply which stops after its first sentence fails."""
    capitals = [row for row in pool if row["topic"] == "capital"]
    for first, second in zip(capitals, capitals[1:] + capitals[:1], strict=True):
        yield {
            "id": f"{first['id']}+{second['id']}",
            "prompt": f"Answer both questions. {first['prompt']} {second['prompt']}",
            "answers": [first["answers"][0], second["answers"][0]],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=MATERIALS, help="the folder to write to")
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    templates = tomllib.loads((HERE / "templates.toml").read_text(encoding="utf-8"))
    questions, clauses = question_sets(templates["questions"]), clause_sets(templates["clauses"])
    files = {f"questions-{name}": rows for name, rows in questions.items()}
    files |= {f"clauses-{name}": rows for name, rows in clauses.items()}
    files["questions-screen-2"] = second_screen(questions["confirm"], QUESTIONS["screen"])
    files["clauses-screen-2"] = second_screen(clauses["confirm"], VERBS["screen"])
    files["agreement"] = list(agreement_tasks(templates["agreement"]))
    files["two-part-questions"] = list(two_part_questions(questions["confirm"]))
    for name, rows in files.items():
        path = out / f"{name}.jsonl"
        # Bytes, so that line endings are the same on every system.
        path.write_bytes("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
        print(f"{path.name}: {len(rows)} tasks")


if __name__ == "__main__":
    main()
