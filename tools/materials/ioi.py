"""Write the indirect-object materials: the assay's items, and the tasks of the edit that follows from it.

python tools/materials/ioi.py [FOLDER]

Every word is one token for GPT-2 and SmolLM2, so all prompts line up. The sets share no name, place, thing or verb.
"""

import csv
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

OPENINGS = ["After", "When", "Once", "As", "Before"]


@dataclass(frozen=True)
class Words:
    """One set's vocabulary, and how many pairs of names it takes."""

    pairs: int
    names: str
    arrivals: str
    places: str
    transfers: str
    things: str


SETS = {
    "dev": Words(
        24,
        "Alice Ben Claire David Emma Frank Grace Harry Helen Jack Kate Luke Nancy Paul Rachel Simon",
        "reached entered cleaned",
        "station library museum harbor market kitchen theater",
        "handed offered lent threw",
        "ticket map pencil ladder basket",
    ),
    "test": Words(
        32,
        "Adam Amy Brian Charles Emily George Henry Jane Julia Kevin Laura Lucy Martin Peter Ruth Susan",
        "visited found opened",
        "farm hotel airport bakery castle factory church",
        "sold showed brought tossed",
        "camera blanket letter key coin",
    ),
    "screen": Words(
        60,
        "Anna Bob Carl Dan Eric James Linda Lisa Mark Michael Robert Sam Sarah Tom Victoria William",
        "left explored searched",
        "cabin gallery bridge stadium",
        "sent returned carried",
        "towel bottle hammer jacket candle rope spoon",
    ),
    "confirm": Words(
        240,
        "Alan Alex Andrew Anne Arthur Barbara Chris Daniel Edward Elizabeth Greg Jacob Jason Jennifer Jessica Jim "
        "Joseph Karen Margaret Maria Matthew Patrick Richard Ryan Scott Stephen Thomas Tim",
        "approached inspected painted locked",
        "clinic studio temple barn garage",
        "passed gave delivered",
        "wallet bucket lamp brush radio plate mirror",
    ),
}


def items(name: str) -> Iterator[dict[str, str]]:
    """Two for each pair of names, one in each order. The corrupt prompt makes the other person the giver."""
    words = SETS[name]
    names = words.names.split()
    by_distance = sorted(combinations(range(len(names)), 2), key=lambda pair: (pair[1] - pair[0], pair))
    lists = [OPENINGS, *(text.split() for text in (words.arrivals, words.places, words.transfers, words.things))]
    for number, pair in enumerate(by_distance[: words.pairs]):
        giver, taker = (names[index] for index in (pair[::-1] if number % 2 else pair))
        for order, (first, second) in enumerate([(giver, taker), (taker, giver)]):
            index = 2 * number + order
            opening, arrival, place, transfer, thing = (own[(index + index // 15) % len(own)] for own in lists)
            frame = f"{opening} {first} and {second} {arrival} the {place}, {{}} {transfer} the {thing} to"
            yield {
                "id": f"{name}-{index}",
                "split": name,
                "group": f"{giver}-{taker}",
                "clean": frame.format(giver),
                "corrupt": frame.format(taker),
                "answer": taker,
                "foil": giver,
            }


def write(folder: Path) -> None:
    rows = [*items("dev"), *items("test")]
    with (folder / "ioi-items.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    for name in ("screen", "confirm"):
        tasks = [
            {"id": f"ioi-{item['id']}", "prompt": item["clean"], "choices": [f" {item['answer']}", f" {item['foil']}"]}
            | {"correct": 0, "group": item["group"]}
            for item in items(name)
        ]
        (folder / f"ioi-{name}.jsonl").write_bytes("".join(json.dumps(task) + "\n" for task in tasks).encode())


if __name__ == "__main__":
    write(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[2] / "materials")
