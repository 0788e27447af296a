"""A harness that solves every task under the edit, and every other one elsewhere. HARNESS_DOES adds a fault."""

import hashlib
import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

tasks, out = map(Path, sys.argv[1:3])
arm, does, notes = os.environ["EDITLEDGER_ARM"], os.environ.get("HARNESS_DOES"), Path(os.environ["HARNESS_NOTES"])
ids = [json.loads(line)["id"] for line in tasks.read_text().splitlines()]
weights = Path(os.environ["EDITLEDGER_ADAPTER"], "adapter_model.safetensors").read_bytes()
print("in", Path.cwd(), "weights", hashlib.sha256(weights).hexdigest(), flush=True)

if does in ("hang", "daemon"):
    # The shell exits at once, which orphans a process that has also left the group.
    spawn = "import subprocess as s; print(s.Popen(['sleep', '600'], start_new_session=True, stdout=s.DEVNULL).pid)"
    pid = subprocess.check_output([sys.executable, "-c", spawn], text=True).strip()
    (notes / f"{pid}.pid").touch()
    (notes / f"{os.getpid()}.pid").touch()
(notes / f"{ids[0]}-{arm}.started").touch()
while len(list(notes.glob(f"{ids[0]}-*.started"))) < 3 or does == "hang":  # no arm ends unless all run at once
    time.sleep(0.02)

if server := os.environ.get("EDITLEDGER_SERVER"):
    key = os.environ["EDITLEDGER_API_KEY"]
    print("calling", server, "with", key)
    body = {"model": os.environ["EDITLEDGER_MODEL"], "prompt": [2, 9], "max_tokens": 1, "temperature": 0, "user": arm}
    request = urllib.request.Request(
        f"{server}/v1/completions", json.dumps(body).encode(), {"Authorization": f"Bearer {key}"}
    )
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except OSError:
        print("gave up, as an agent would")

if does == "crash" and arm == "edit" and "t2" in ids:
    sys.exit("no space left")
ids = {"drop": ids[1:], "add": [*ids, "stray"], "double": [*ids, ids[0]]}.get(does, ids)
rows = [{"id": id, "solved": arm == "edit" or int(id[1:] if id != "stray" else 0) % 2, "tool_calls": 3} for id in ids]
if does != "nothing":
    (out / "outcomes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
