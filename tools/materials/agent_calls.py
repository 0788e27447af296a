"""Write materials/agent-calls.jsonl: made-up agent requests with reasoning and a tool call, to show the format.

python tools/materials/agent_calls.py
"""

import json
from itertools import product
from pathlib import Path

MODULES = ["cache", "parser", "ledger", "mailer", "router", "billing", "search"]
FAULTS = ["drops the last item", "fails on an empty list", "ignores the time zone", "reads the wrong key"]
STEPS = [
    "The report says that {module} {fault}.",
    "I have not seen {module}.py yet, so any fix now would be a guess.",
    "A test for {module} would show the fault in a few seconds.",
    "The callers of {module} must keep working.",
    "The change should be small.",
]


def request(number: int, module: str, fault: str, turn: int) -> dict[str, object]:
    tools = [
        ("read_file", {"path": f"src/{module}.py"}),
        ("run_command", {"command": f"pytest tests/test_{module}.py -x"}),
        ("edit_file", {"path": f"src/{module}.py", "old": "items[:-1]", "new": "items"}),
    ]
    name, arguments = tools[(number + turn) % 3]
    steps = [STEPS[0], *STEPS[1 + (number + turn) % 3 :]]
    reply = {
        "role": "assistant",
        "content": "",
        "reasoning": "\n".join(step.format(module=module, fault=fault) for step in steps),
        "tool_calls": [{"type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}],
    }
    asked = f"The {module} module {fault}. " + ("Please fix it." if turn == 0 else "Find out why, and fix it.")
    return {"task": f"{module}-{number}", "messages": [{"role": "user", "content": asked}, reply]}


if __name__ == "__main__":
    rows = [request(n, *task, turn) for n, task in enumerate(product(MODULES, FAULTS)) for turn in (0, 1)]
    out = Path(__file__).parents[2] / "materials" / "agent-calls.jsonl"
    out.write_text("".join(json.dumps(row) + "\n" for row in rows), newline="\n")
