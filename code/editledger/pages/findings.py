"""What a fit, a build and a freeze found."""

from collections.abc import Sequence

from editledger.pages.blocks import Block, Code, Facts, Line, Span, Table, Text
from editledger.pages.words import code, entry_link, mark, number, percent, signed
from editledger.record.files import Json


def diagnostics(values: dict[str, float]) -> list[Block]:
    rows = [[name, number(value)] for name, value in values.items()]
    return [Table(["diagnostic", "value"], rows)] if rows else []


def checker(arms: dict[str, Json]) -> Block:
    return Code("\n".join(f"OK {arm}: {figures['line']}" for arm, figures in arms.items()))


def hashes(arms: dict[str, Json]) -> list[tuple[str, Line]]:
    return [(figures["folder"], code(figures["sha256"])) for figures in arms.values()]


def build(arms: dict[str, Json]) -> list[Block]:
    return [checker(arms), Facts(hashes(arms))]


def at_freeze(freeze: Json) -> list[Block]:
    remarks: list[Block] = [Text(remark) for remark in freeze["remarks"]]
    return [*remarks, *neighbours(freeze), *power(freeze["power"])]


def neighbours(freeze: Json) -> list[Block]:
    blocks: list[Block] = [
        Text(
            [
                Span("Near-duplicate", "warn"),
                " of ",
                entry_link(near["entry"]),
                f" (cosine {near['cosine']:.3f}), ",
                *(["whose verdict was ", mark(near["verdict"])] if near["verdict"] else ["which had no verdict yet"]),
            ]
        )
        for near in freeze["near_duplicates"]
    ]
    if overlap := freeze["champion_overlap"]:
        said = (
            f" the champion (cosine {overlap['cosine']:.3f}). Stacked, the two give {overlap['dose']:.2f} times "
            "the champion's dose along its own direction."
        )
        blocks.append(Text([Span("Overlaps", "warn"), said]))
    return blocks


def power(stages: Sequence[Json]) -> list[Block]:
    if not stages:
        return []
    head = ["stage", "tasks", "passes a useless edit", "detects a gain of", "tasks needed"]
    rows = [
        [s["stage"], number(s["tasks"]), percent(s["passes_useless"]), signed(round(s["detects_gain"], 1))]
        + ([number(s["tasks_needed"])] if s["tasks_needed"] else [])
        for s in stages
    ]
    won_or_lost = [stage for stage in stages if stage.get("unit", "tasks") == "tasks"]
    said = ["The gain would be found 19 times in 20, against the references."]
    if won_or_lost:
        noise = f"{percent(won_or_lost[0]['disagreement'])} of tasks ({won_or_lost[0]['source']})"
        said.append(f"It counts tasks solved, and supposes that two arms differ by chance on {noise}.")
    if len(won_or_lost) < len(stages):
        said.append("For another metric it is a sum over the tasks, in standard deviations of one task's gain.")
    for stage in stages:
        if stage.get("placebos"):
            said.append(
                f"The edit must also do better than the best of {stage['placebos']} placebos, as one more of them "
                f"would {percent(stage['passes_placebo'])} of the time."
            )
    return [Table(head[: len(rows[0])], rows), Text(" ".join(said), "aside")]
