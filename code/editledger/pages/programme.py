"""The programme as a whole: its terms, its champions, and what the queue does."""

from collections.abc import Sequence
from typing import Any

from editledger.pages.blocks import Block, Facts, Items, Line, Span, Table, Text
from editledger.pages.words import code, count, joined, mark, next_step
from editledger.record.files import Json
from editledger.record.overview import Pool


def terms(policy: Json) -> Facts:
    rows: list[tuple[str, Line]] = [(stage, ", ".join(sets)) for stage, sets in policy["sets"].items()]
    rows += [
        ("guardrails", ", ".join(["text", *policy["guardrails"]])),
        ("promotes", " or ".join([*policy["accept"], *policy["allow"]])),
        ("the queue", "promotes" if policy["promote"] else "leaves promotion to the operator"),
        ("policy.toml is not in force", policy.get("error", "")),
    ]
    return Facts([(label, line) for label, line in rows if line])


def survey(
    policy: Json, champions: Sequence[Any], queue: dict[str, list[str]], pools: Sequence[Pool], tried: Sequence[Any]
) -> list[Block]:
    blocks: list[Block] = [Text("Champions", "heading")]
    rows: list[list[Line]] = [[own.entry, str(own.generation), own.model] for own in champions]
    blocks.append(Table(["champion", "generation", "base"], rows) if rows else Text("No edit has been promoted."))
    doubts = [f"{own.entry}: {doubt}" for own in champions for doubt in own.doubts]
    if doubts:
        blocks += [Text("Undermined", "alarm"), Items(doubts)]
    blocks += [Text("Terms", "heading"), terms(policy), Text("Queue", "heading")]
    blocks.append(Facts([(place, ", ".join(names)) for place, names in queue.items()]) if queue else Text("Empty."))
    if "stale" in queue:
        blocks.append(Text(["Move a stale entry with ", code("editledger new NAME --from ENTRY")], "aside"))
    if pools:
        fresh: list[tuple[str, Line]] = [(pool.path, f"{pool.fresh:,} of {pool.tasks:,}") for pool in pools]
        blocks += [Text("Fresh tasks", "heading"), Facts(fresh)]
    if tried:
        rows = [[own.name, _result(own.result), own.nearest or "", own.title] for own in tried]
        blocks += [Text("Tried", "heading"), Table(["entry", "result", "nearest", "title"], rows)]
    return blocks


def _result(words: str) -> Line:
    verdict, space, rest = words.partition(" ")
    return [mark(verdict), space + rest]


def step(done: Json) -> list[Block]:
    names = ", ".join(done["entries"])
    if done["action"] == "ran":
        said = f": the {done['stage']} of {count(len(done['entries']), 'entry', 'entries')}"
        verdicts: list[tuple[str, Line]] = [(name, mark(verdict)) for name, verdict in done["verdicts"].items()]
        return [Text([Span(f"Batch {done['batch']}", "strong"), said]), Facts(verdicts)]
    if done["action"] == "promoted":
        return [Text([Span(names, "strong"), " is the new ", mark("champion"), "."])]
    action = Span(done["action"].capitalize(), "bad" if done["action"] == "failed" else "warn")
    return [Text(joined([action, f"{names or 'the policy'}:", done["reason"]], " ")), *next_step(done["next"])]
