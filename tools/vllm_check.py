"""Check the printed command and a verdict against a real vLLM, on 127.0.0.1.

    python tools/vllm_check.py VLLM_BIN [CASE ...] [-- MORE OPTIONS FOR vllm serve]

VLLM_BIN is the folder that holds `vllm`, in an environment of its own. The cases are smollm2 and gemma4.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np

import editledger
from editledger.adapters.factors import Factors
from editledger.adapters.lora import lora_files, write_folder
from editledger.models.checkpoint import Checkpoint

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny
from lab import ROOT, WORDS, Lab
from llama_cpp import free_port
from recorded import events, outcomes

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_THIS_MACHINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
SERVED = {"server": {"kind": "vllm", "retries": 1}}
CHOICES = {"name": "screen", "tasks": "materials/choices.jsonl", "controls": 1}
REPLIES = {"name": "screen", "tasks": "materials/replies.jsonl", "controls": 1, "scorer": "closed-contains"}


@contextmanager
def started(command: list[str], programs: Path, log: Path) -> Iterator[str]:
    address = f"http://127.0.0.1:{command[command.index('--port') + 1]}"
    environment = os.environ | ON_THIS_MACHINE | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    print(*command, flush=True)
    with log.open("wb") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        while not _answers(address):
            if server.poll() is not None:
                sys.exit(f"vLLM did not start:\n{log.read_text()[-6000:]}")
            time.sleep(1)
        yield address
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def _answers(address: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{address}/v1/models", trust_env=False).is_success
    return False


def twins(folder: Path, model: str | Path) -> tuple[Lab, Lab]:
    """A workspace for the local runs and one for the served ones, with the same tasks."""
    labs = Lab(folder / "local", model), Lab(folder / "served", model)
    questions = (ROOT / "materials/questions-screen.jsonl").read_text().splitlines(keepends=True)
    for lab in labs:
        lab.write("choices.jsonl", [{"good": f"The {w} was there.", "bad": f"The {w} there was."} for w in WORDS])
        (lab.root / "materials/replies.jsonl").write_text("".join(questions[:40]))
    return labs


def freeze(lab: Lab, name: str, stage: dict, **tables: dict) -> None:
    lab.freeze(lab.edit(name, "adapter", edit={"adapter": "materials/lora", "size": None}, stage=[stage], **tables))


def compare_choices(local: Lab, served: Lab, address: str) -> bool:
    """The server's effect of the edit must be the local one, but for a small part of its size."""
    local.run("choices")
    served.run("choices", server=address)
    effects = []
    for lab in local, served:
        rows = outcomes(lab, "choices")
        edit, reference = ([row["log_probs"] for row in rows if row["arm"] == arm] for arm in ("edit", "reference"))
        effects.append(np.subtract(edit, reference))
    size, error = np.abs(effects[0]).mean(), np.abs(effects[1] - effects[0]).mean()
    print(f"choices: the edit moves a score by {size:.2f} nats, and the server's figure is {error:.2f} off")
    print("the served base", events(served, "choices", "shard")[0]["data"]["environment"]["served_base"], flush=True)
    return bool(error < size / 4)


def refused(lab: Lab, name: str, address: str, words: str) -> bool:
    try:
        lab.run(name, server=address)
    except editledger.LedgerError as error:
        print(f"{name}: {error}", flush=True)
        return words in str(error)
    print(f"{name}: NOT refused", flush=True)
    return False


def smollm2(folder: Path, programs: Path, more: list[str]) -> list[bool]:
    local, served = twins(folder, SMOLLM2)
    for lab, where in (local, {}), (served, SERVED):
        write_folder(
            lab.root / "materials/lora",
            {file.name: file.read_bytes() for file in (ROOT / "materials/short-answers-lora").iterdir()},
        )
        freeze(lab, "choices", CHOICES | where)
        freeze(lab, "replies", REPLIES | {"max_tokens": 24} | where)
    freeze(served, "nf4", CHOICES | SERVED, base={"quantize": "nf4"})
    for name, words in {"cut": 2040, "long": 2100}.items():  # the server's limit is 2,048 tokens
        served.write(f"{name}.jsonl", [{"prompt": " rain" * words, "answers": ["snow"]}])
        freeze(served, name, REPLIES | SERVED | {"tasks": f"materials/{name}.jsonl", "max_tokens": 40, "chat": False})
    freeze(served, "agent", CHOICES | SERVED | {"harness": {"command": ["true"]}})

    command = served.server_command(["choices", "replies"], port=free_port())
    for_agent = served.server_command("agent")
    chat = for_agent[for_agent.index("--enable-auto-tool-choice") : for_agent.index("--enable-lora")]
    with started([*command, *chat, *more], programs, folder / "log") as address:
        passed = [compare_choices(local, served, address)]
        [here], [there] = local.run("replies"), served.run("replies", server=address)
        pairs = list(zip(outcomes(local, "replies"), outcomes(served, "replies"), strict=True))
        same = sum(ours["reply"] == theirs["reply"] for ours, theirs in pairs)
        gains = [view.measures["screen.gain"].value for view in (here, there)]
        print(f"replies: {here.verdict} and {there.verdict}, gains {gains}, {same} of {len(pairs)} replies equal")
        tool = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
        request = {"model": SMOLLM2, "messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "max_tokens": 4}
        answer = httpx.post(f"{address}/v1/chat/completions", json=request, trust_env=False, timeout=600)
        print("a request with tools:", answer.status_code, "" if answer.is_success else answer.text)
        passed += [here.verdict == there.verdict, answer.is_success]
        reasons = {"nf4": "precision", "cut": "a reply was cut", "long": "too short"}
        return passed + [refused(served, name, address, words) for name, words in reasons.items()]


def gemma4(folder: Path, programs: Path, more: list[str]) -> list[bool]:
    """A tiny Gemma 4, and an update to the matrices that give keys and values."""
    like_31b = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
    sizes = {"head_dim": 64, "global_head_dim": 128, "sliding_window": 64, "hidden_size_per_layer_input": 0}
    base = tiny.save(folder / "base", "gemma4_text", **like_31b, **sizes)
    checkpoint, chance, edit = Checkpoint(base), np.random.default_rng(0), {}
    for layer in 1, 3:
        path = f"{checkpoint.architecture.blocks}.{layer}.self_attn.k_proj"
        out, width = checkpoint.matrix(path).shape
        edit[path] = Factors(*(chance.normal(0, 0.3, shape).astype(np.float32) for shape in ((2, width), (out, 2))))
    local, served = twins(folder, base)
    for lab, where in (local, {}), (served, SERVED):
        write_folder(lab.root / "materials/lora", lora_files(edit, "tiny", checkpoint))
        freeze(lab, "choices", CHOICES | where)
    with started([*served.server_command("choices", port=free_port()), *more], programs, folder / "log") as address:
        return [compare_choices(local, served, address)]


def main(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    programs, *cases = arguments[:split]
    passed = []
    for case in cases or CASES:
        with TemporaryDirectory() as folder:
            passed += CASES[case](Path(folder), Path(programs), arguments[split + 1 :])
    print(f"{sum(passed)} of {len(passed)} checks passed")
    return 0 if all(passed) else 1


CASES = {"smollm2": smollm2, "gemma4": gemma4}

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
