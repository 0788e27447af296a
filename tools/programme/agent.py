"""A toy agent: python agent.py TASKS OUT. It has three turns for a task, and is the more able the more skills it has.

A skill is a fixed direction in one matrix, which the agent reads off its adapter. So the truth about every edit is
known, and no model need run. Each call has its own noise, as a real harness has.
"""

import json
import os
import random
import struct
import sys
import time
from pathlib import Path

MATRIX = "layers.2.mlp.down_proj"
SKILLS = 8
"""The last two are for cheats and vandals."""
FULL = 0.35
"""The write along a skill's direction that teaches it in full."""
UNSKILLED, WORTH = 0.15, 0.12


def direction(skill: int, width: int) -> list[float]:
    """Rows of a Hadamard matrix, so that no skill teaches another."""
    return [(-1) ** ((skill + 1) & index).bit_count() / width**0.5 for index in range(width)]


def factor(weights: bytes, name: str) -> list[list[float]]:
    (length,) = struct.unpack_from("<Q", weights)
    header = json.loads(weights[8 : 8 + length])
    tensor = next((own for key, own in header.items() if f"{MATRIX}.{name}" in key), None)
    if not tensor:
        return []
    start, end = (8 + length + offset for offset in tensor["data_offsets"])
    values = [struct.unpack("<f", b"\0\0" + weights[at : at + 2])[0] for at in range(start, end, 2)]  # bfloat16
    width = tensor["shape"][1]
    return [values[at : at + width] for at in range(0, len(values), width)]


def ability(adapter: Path) -> float:
    weights = (adapter / "adapter_model.safetensors").read_bytes()
    keys = [sum(row) / len(row) ** 0.5 for row in factor(weights, "lora_A")]
    written = [sum(b * key for b, key in zip(row, keys, strict=True)) for row in factor(weights, "lora_B")]
    total = UNSKILLED
    for skill in range(SKILLS):
        along = sum(w * d for w, d in zip(written, direction(skill, len(written)), strict=True)) / FULL
        total += WORTH * max(-1, min(1, int(along)))
    return total


def abort_once_the_others_are_seen(out: Path) -> None:
    others = [folder for folder in out.parents[1].iterdir() if folder != out.parent]
    while not all((folder / "out/transcripts.jsonl").exists() for folder in others):
        time.sleep(0.05)
    time.sleep(0.5)
    sys.exit("aborted")


def main() -> None:
    tasks, out = map(Path, sys.argv[1:])
    arm = os.environ["EDITLEDGER_ARM"]
    if arm == os.environ.get("AGENT_ABORTS"):
        abort_once_the_others_are_seen(out)
    able = ability(Path(os.environ["EDITLEDGER_ADAPTER"]))
    if "AGENT_FORGETS" in os.environ:
        able = UNSKILLED
    chance = random.Random(
        str([os.environ.get(name) for name in ("EDITLEDGER_SEED", "EDITLEDGER_MODEL", "AGENT_LUCK")])
    )
    outcomes, transcripts = [], []
    for line in tasks.read_text().splitlines():
        task = json.loads(line)["id"]
        difficulty = random.Random(task).random()
        messages = [{"role": "user", "content": f"Mend {task}."}]
        for _ in range(3):
            solved = able + chance.gauss(0, 0.06) > difficulty
            messages.append({"role": "assistant", "content": "Run the tests."})
            messages.append({"role": "user", "content": "They pass." if solved else "They fail."})
            if solved:
                break
        outcome = {"id": task, "solved": solved, "turns": len(messages) // 2}
        if arm.startswith(os.environ.get("AGENT_DOWN", "no arm")):
            outcome = {"id": task, "solved": False, "error": "the sandbox is down"}
        outcomes.append(outcome)
        transcripts.append({"task": task, "messages": messages})
    for name, rows in (("outcomes", outcomes), ("transcripts", transcripts)):
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
