"""A server that answers as vLLM 0.32 was seen to. It computes with stock transformers and merged weights."""

import json
import random
import threading
from collections import Counter
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file

import tiny


class FakeVllm(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder, most_tokens=2048):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.address = str(folder), f"http://127.0.0.1:{self.server_port}"
        self.model, self.computing, self.stopped = tiny.plain(Path(folder)), threading.Lock(), threading.Event()
        self.loaded, self.requests, self.key = {}, [], None
        self.in_flight, self.most_in_flight, self.counting = Counter(), Counter(), threading.Lock()
        self.ignores = lambda name: False
        self.most_tokens = most_tokens
        self.noise = 0.0
        """Nats, added only under an adapter that is not zero."""
        self.fault = lambda body: None
        """May return a status, "hang" or "restart"."""
        self._chance = random.Random(0)
        # As in vLLM, what is cached is known by the adapter's name and path, and not by its content.
        self._weights, self._log_probs = cache(self._weights), cache(self._log_probs)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that has given up closes its end."""

    def answer(self, path, body):
        if path == "/v1/models":
            adapters = [{"id": name, "root": root, "parent": self.folder} for name, root in self.loaded.copy().items()]
            return 200, {"object": "list", "data": [{"id": self.folder, "parent": None}, *adapters]}
        if path == "/v1/load_lora_adapter":
            if body["lora_name"] in self.loaded:
                return 400, {"error": {"message": "The lora adapter has already been loaded."}}
            self._weights(body["lora_path"])
            self.loaded[body["lora_name"]] = body["lora_path"]
            return 200, "Success: LoRA adapter added successfully."
        if path != "/v1/completions":
            return 404, {"detail": "Not Found"}
        self.requests.append(body)
        with self.counting:
            self.in_flight[body["model"]] += 1
            self.most_in_flight |= self.in_flight
        try:
            return self._complete(body)
        finally:
            with self.counting:
                self.in_flight[body["model"]] -= 1

    def _complete(self, body):
        with self.counting:
            fault = self.fault(body)
        if fault == "hang":
            self.stopped.wait()
        elif fault == "restart":
            self.loaded = {}
            raise ConnectionResetError
        elif fault:
            return fault, {"error": {"message": f"{self.folder}/weights at {self.address} with key {self.key}"}}
        if not (root := self.loaded.get(body["model"])) and body["model"] != self.folder:
            return 404, {"error": {"message": f"The model `{body['model']}` does not exist."}}
        root, prompt, reply = None if self.ignores(body["model"]) else root, tuple(body["prompt"]), []
        if len(prompt) >= self.most_tokens:
            message = f"This model's maximum context length is {self.most_tokens} tokens."
            return 400, {"error": {"message": message}}
        budget = min(body["max_tokens"], self.most_tokens - len(prompt))  # it shortens a reply without a word
        stops = {1, *body.get("stop_token_ids", [])}
        chance = torch.Generator().manual_seed(body.get("seed", 0))
        while len(reply) < budget and stops.isdisjoint(reply):
            scores, heat = self._log_probs(root, (*prompt, *reply))[-1], body["temperature"]
            reply.append(int((scores / heat).softmax(0).multinomial(1, generator=chance) if heat else scores.argmax()))
        choice = {"index": 0, "text": "", "token_ids": reply if body.get("return_token_ids") else None}
        choice["finish_reason"] = "length" if stops.isdisjoint(reply) else "stop"
        if body.get("prompt_logprobs") is not None:
            noise = self.noise * any(change.any() for change in self._weights(root)[1])
            choice["prompt_logprobs"] = [None] + [
                {str(token): {"logprob": float(row[token]) + self._chance.uniform(-noise, noise)}}
                for row, token in zip(self._log_probs(root, prompt), prompt[1:], strict=False)
            ]
        return 200, {"model": body["model"], "choices": [choice]}

    def _weights(self, root):
        factors = load_file(Path(root) / "adapter_model.safetensors") if root else {}
        changes = {
            key.removeprefix("base_model.model.").replace(".lora_A", ""): (
                factors[key.replace("lora_A", "lora_B")].float() @ a.float()
            )
            for key, a in factors.items()
            if "lora_A" in key
        }
        with self.computing:
            return {name: self.model.get_parameter(name) + own for name, own in changes.items()}, [*changes.values()]

    def _log_probs(self, root, tokens):
        weights, _ = self._weights(root)
        with self.computing, torch.no_grad():
            return torch.func.functional_call(self.model, weights, torch.tensor([tokens])).logits[0].log_softmax(-1)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        if self.server.key and self.headers.get("Authorization") != f"Bearer {self.server.key}":
            status, answer = 401, {"error": "Unauthorized"}
        else:
            status, answer = self.server.answer(self.path, body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
