"""What a lab's record holds, read from its files."""

import json
import subprocess


def git(lab, *args):
    settings = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid", "-c", "core.autocrlf=true"]
    subprocess.run(["git", *settings, "-C", lab.root, *args], check=True, capture_output=True)


def events(lab, name, kind):
    """Those of guardrails are left out."""
    found = [json.loads(path.read_text()) for path in sorted(lab.root.glob(f"ledger/{name}/record/*-{kind}-*.json"))]
    return [event for event in found if not event["data"].get("guardrail")]


def outcomes(lab, name):
    """Every row of every shard, in one order."""
    files = [lab.root / next(iter(event["files"])) for event in events(lab, name, "shard")]
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return sorted(rows, key=lambda row: (row["task"], row["arm"], row["sample"]))


def everything(lab):
    """The text of all events and observations."""
    return "".join(path.read_text(errors="replace") for path in lab.root.glob("ledger/*/*/*"))


def rows_of(lab, view, run=-1):
    return [
        json.loads(line)
        for file in view.runs[run].files[1:]
        if "observations" in file
        for line in (lab.root / file).open()
    ]


def by_arm(rows, key="reply"):
    return {arm: [row[key] for row in rows if row["arm"] == arm] for arm in {row["arm"] for row in rows}}
