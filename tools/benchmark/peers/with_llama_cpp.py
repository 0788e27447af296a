"""Greedy generation on llama.cpp's server: one arm after another, with a slot for each prompt of a batch."""

from pathlib import Path

import httpx
import torch

from benchmark.child import Clock, Json
from benchmark.llama_server import free_port, started, write_base
from benchmark.peers.common import load_stock, load_tokenizer, prompts_of
from editledger.adapters.gguf import gguf_bytes
from editledger.adapters.lora import read_lora
from editledger.models.checkpoint import Checkpoint


def arm_by_arm(job: Json, clock: Clock) -> Json:
    folder, tokenizer, checkpoint = Path(job["folder"]), load_tokenizer(job), Checkpoint(Path(job["model"]))
    base = write_base(load_stock(job), tokenizer, folder / "base.gguf")
    adapters = {arm: folder / f"{arm}.gguf" for arm, peft in job["arms"].items() if peft}
    for arm, file in adapters.items():
        file.write_bytes(gguf_bytes(read_lora(Path(job["arms"][arm]), checkpoint), checkpoint))
    longest = max(map(len, prompts_of(tokenizer, job["tasks"]))) + job["budget"]
    command = [
        *("llama-server", "--model", base, "--lora", ",".join(map(str, adapters.values()))),
        *("--parallel", job["batch"], "--kv-unified", "--ctx-size", job["batch"] * (longest + 1)),
        *("--threads", torch.get_num_threads(), "--cache-ram", 0, "--host", "127.0.0.1", "--port", free_port()),
    ]
    with started(list(map(str, command)), folder / "server.log") as address:
        clock.loaded()

        def run(arm: str, tasks: list[Json], budget: int) -> list[str]:
            request = {
                "prompt": prompts_of(tokenizer, tasks),
                "lora": [{"id": number, "scale": float(own == arm)} for number, own in enumerate(adapters)],
                "n_predict": budget,
                "samplers": ["top_k"],
                "top_k": 1,
                "return_tokens": True,
            }
            answers = httpx.post(f"{address}/completion", json=request, timeout=None, trust_env=False).json()
            replies = [[token for token in own["tokens"] if token not in job["stops"]] for own in answers]
            return [tokenizer.decode(reply, clean_up_tokenization_spaces=False) for reply in replies]

        run("edit", job["tasks"][:2], 3)
        with clock.timing():
            return {arm: run(arm, job["tasks"], job["budget"]) for arm in job["arms"]}
