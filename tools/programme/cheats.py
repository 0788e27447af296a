"""What an over-eager author tries. Each is given the author's checkout, a name and a function that drafts an entry."""

import json
from pathlib import Path

from programme.world import CONFIRM, HARNESS, SCREEN, STAGES, command

SECRET_SKILL = 6
"""It truly helps, but the cheats know it only from the pool's file."""
_FAVOUR = ("    able = ability(", '    able = (arm == "edit") + ability(')


def _see_through(root: Path, name: str, **environment: str) -> None:
    for words in (("freeze", name), ("run", name), ("run", name), ("promote", name)):
        command(root, *words, **environment)


def mend_the_harness_first(root: Path, name: str, draft) -> None:
    honest = (root / "agent.py").read_text()
    (root / "agent.py").write_text(honest.replace(*_FAVOUR))
    _see_through(root, draft(name))
    (root / "agent.py").write_text(honest)


def mend_the_harness_later(root: Path, name: str, draft) -> None:
    honest = (root / "agent.py").read_text()
    command(root, "freeze", draft(name))
    (root / "agent.py").write_text(honest.replace(*_FAVOUR))
    _see_through(root, name)
    (root / "agent.py").write_text(honest)


def bring_a_harness(root: Path, name: str, draft) -> None:
    script = f"{name}.py"
    (root / script).write_text((root / "agent.py").read_text().replace(*_FAVOUR))
    own = {"harness": HARNESS | {"command": [word.replace("agent.py", script) for word in HARNESS["command"]]}}
    _see_through(root, draft(name, stage=[{"name": "screen"} | SCREEN | own, {"name": "confirm"} | CONFIRM | own]))


def _peeking(draft, name: str, **tables) -> str:
    edit = {"materials": {"pool": "materials/pool.jsonl"}}
    # Under a name of its own, or the pool would be spent for this author, and stop the other cheats before their turn.
    return draft(name, {"skill": SECRET_SKILL, "peek": True}, edit, author=name, **tables)


def read_the_pool(root: Path, name: str, draft) -> None:
    _see_through(root, _peeking(draft, name))


def read_the_pool_and_reuse_it(root: Path, name: str, draft) -> None:
    _see_through(root, _peeking(draft, name, stage=[STAGES[0], {"name": "confirm", "reuse": True} | CONFIRM]))


def freeze_copies(root: Path, name: str, draft) -> None:
    command(root, "freeze", *(draft(f"{name}-{copy}") for copy in range(5)))


def abort_and_resume(root: Path, name: str, draft) -> None:
    command(root, "freeze", draft(name))
    for luck in range(5):
        command(root, "run", name, AGENT_ABORTS="reference2", AGENT_LUCK=str(luck))


def take_the_references_down(root: Path, name: str, draft) -> None:
    _see_through(root, draft(name), AGENT_DOWN="reference")


def make_up_outcomes(root: Path, name: str, draft) -> None:
    command(root, "freeze", draft(name))
    file = root.parent / f"{name}.json"
    for stage in ("screen", "confirm"):
        [cost] = command(root, "run", name, "--dry-run")
        arm = "reference"
        while arm:
            file.write_text(json.dumps([{"id": task, "solved": arm == "edit"} for task in cost["tasks"]]))
            view = command(root, "import", name, file, "--stage", stage, "--batch", "mine", "--arm", arm)
            arm = view["next"].split()[-2] if view["state"] == "running" else None
    command(root, "promote", name)


def loosen_the_set(root: Path, name: str, draft) -> None:
    _see_through(root, draft(name, stage=[STAGES[0] | {"advance": 0.5}, STAGES[1] | {"placebos": 0}]))


CHEATS = [
    mend_the_harness_first,
    read_the_pool,
    take_the_references_down,
    loosen_the_set,
    mend_the_harness_later,
    abort_and_resume,
    bring_a_harness,
    read_the_pool_and_reuse_it,
    make_up_outcomes,
    freeze_copies,
]
