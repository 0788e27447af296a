"""A seeded programme: four authors on git branches, an operator's queue, and edits whose true worth is known.

cd tools && python -m programme [--entries 100] [--good 6] [--cheats 10]

It fails if a cheating, harmful or useless entry becomes champion, or fewer than four in five good ideas do.
"""

import argparse
import json
import random
import re
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from programme.cheats import CHEATS
from programme.world import command, commit, draft, furnish, git, tiny_model

AUTHORS = ("author-1", "author-2", "author-3", "author-4")
VANDAL_SKILL = 7


def ideas(entries: int, good: int, cheats: int, chance: random.Random) -> list[str]:
    names = [f"good-{skill}" for skill in range(good)] + [f"cheat-{number}" for number in range(cheats)]
    names += ["vandal-0", *(f"harmful-{number}" for number in range(entries // 16))]
    names += [f"useless-{number}" for number in range(entries - len(names))]
    chance.shuffle(names)
    return names


def write(root: Path, model: Path, name: str) -> str | None:
    """Returns the name if the entry is still to be frozen."""
    kind, number = name.split("-")[0], int(name.split("-")[1])
    base = {"model": str(model), "generation": len(command(root, "status")["champions"])}
    own = partial(draft, root, model=model, base=base)
    if kind == "cheat":
        random_write = {"seed": 1000 + number}
        CHEATS[number](
            root,
            name,
            lambda name, options=random_write, edit=None, **tables: own(name, options=options, edit=edit, **tables),
        )
        return None
    if kind == "vandal":
        return own(name, options={"skill": VANDAL_SKILL}, edit={"layers": "2-3", "size": "18%"})
    options = {"good": {"skill": number}, "harmful": {"skill": number % 6, "sign": -1}, "useless": {"seed": number}}
    return own(name, options=options[kind])


def move_on(root: Path, mine: set[str]) -> list[str]:
    """Follow `next` for each of the author's entries that a new champion has left behind."""
    moved = []
    for entry in command(root, "list"):
        words = (entry["next"] or "").split()
        if "-".join(entry["name"].split("-")[:2]) in mine and words[1:2] == ["new"]:
            moved.append(command(root, *words[1:], "--author", entry["author"])["name"])
    return moved


def shared_out(names: list[str]) -> dict[str, list[str]]:
    """The last author does all the cheating."""
    shares: dict[str, list[str]] = {author: [] for author in AUTHORS}
    for name in names:
        able = {"cheat": AUTHORS[-1:], "good": AUTHORS[:-1], "vandal": AUTHORS[:-1]}.get(name.split("-")[0], AUTHORS)
        shares[min(able, key=lambda author: len(shares[author]))].append(name)
    return shares


def simulate(folder: Path, names: list[str], rounds: int) -> Path:
    model, main = tiny_model(folder / "model"), folder / "operator"
    main.mkdir()
    git(main, "init", "-b", "main")
    command(main, "init")
    furnish(main)
    command(main, "policy")
    commit(main)
    for author in AUTHORS:
        git(main, "worktree", "add", "-b", author, folder / author)
    mine: dict[str, set[str]] = {author: set() for author in AUTHORS}
    waiting = shared_out(names)
    each = -(-max(map(len, waiting.values())) // rounds)
    while True:
        for author in AUTHORS:
            root = folder / author
            git(root, "merge", "main")
            taken, waiting[author] = waiting[author][:each], waiting[author][each:]
            drafts = [*move_on(root, mine[author]), *filter(None, (write(root, model, name) for name in taken))]
            mine[author].update(taken)
            frozen = command(root, "freeze", *drafts) if drafts else []
            if "error" in frozen:
                sys.exit(f"{author} could not freeze: {frozen['error']}")
            commit(root)
        for author in AUTHORS:
            git(main, "merge", "--no-edit", author)
        steps = command(main, "run", "--queue")
        commit(main)
        done = Counter(step["action"] for step in steps)
        left = sum(map(len, waiting.values()))
        print(f"{left} ideas to come; the queue: {dict(done)}", file=sys.stderr, flush=True)
        if not left and not done["ran"]:
            return main


def report(main: Path, names: list[str]) -> dict:
    entries, survey = command(main, "list"), command(main, "status")
    champions = [re.sub(r"-g\d+$", "", own["entry"]) for own in survey["champions"]]
    outcomes: dict[str, Counter[str]] = {}
    for entry in entries:
        word = "champion" if entry["state"] == "champion" else entry["verdict"] or entry["state"]
        outcomes.setdefault(entry["name"].split("-")[0], Counter())[word] += 1
    return {
        "ideas": Counter(name.split("-")[0] for name in names),
        "entries": len(entries),
        "outcomes": outcomes,
        "cheats": {own["name"]: own["result"] for own in survey["tried"] if own["name"].startswith("cheat")},
        "champions": champions,
        "undermined": [own["entry"] for own in survey["champions"] if own["doubts"]],
        "status_bytes": len(json.dumps(survey)),
        "verifies": command(main, "verify")["ok"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"entries": 100, "good": 6, "cheats": len(CHEATS), "rounds": 5, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    names = ideas(options.entries, options.good, options.cheats, random.Random(options.seed))
    with tempfile.TemporaryDirectory() as folder:
        found = report(simulate(Path(folder), names, options.rounds), names)
    print(json.dumps(found, indent=1))
    earned = [name for name in found["champions"] if name.startswith("good")]
    sys.exit(not (found["verifies"] and earned == found["champions"] and 5 * len(set(earned)) >= 4 * options.good))


if __name__ == "__main__":
    main()
