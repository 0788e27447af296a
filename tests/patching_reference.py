"""Activation patching with stock transformers: one sequence at a time, and one forward hook for each site."""

from contextlib import ExitStack
from functools import cache

import torch

import tiny

ATTENTION_WRITERS = ("attn.c_proj", "self_attn.o_proj", "attention.dense", "linear_attn.out_proj")


class Reference:
    """A site is (part, layer, head). A patch maps a site to {position: its new state}."""

    def __init__(self, folder):
        self.model = tiny.plain(folder)
        modules = self.model.named_modules()
        self.blocks = next(m for path, m in modules if path.endswith((".layers", ".h")) and "vision" not in path)
        self.states = cache(self.states)

    def module(self, part, layer):
        block = self.blocks[layer]
        if part == "block":
            return block
        if part != "head" and hasattr(block, "post_feedforward_layernorm"):
            return block.post_attention_layernorm if part == "attn" else block.post_feedforward_layernorm
        if part == "mlp":
            return block.mlp
        return next(module for path, module in block.named_modules() if path in ATTENTION_WRITERS)

    def watch(self, part, layer, function):
        """`function` gets a [tokens, width] view, which it may change."""
        module = self.module(part, layer)
        if part == "head":
            return module.register_forward_pre_hook(lambda _, inputs: function(inputs[0][0]))
        return module.register_forward_hook(lambda _, inputs, output: function(output[0]))

    def states(self, tokens, part, layer):
        seen = []
        with self.watch(part, layer, lambda state: seen.append(state.clone())):
            tiny.plain_log_probs(self.model, list(tokens))
        return seen[0]

    def log_prob(self, prompt, continuation, patch=None, basis=None):
        with ExitStack() as hooks:
            for (part, layer, head), values in (patch or {}).items():
                hooks.enter_context(self.watch(part, layer, setter(head, values, basis)))
            scores = tiny.plain_log_probs(self.model, [*prompt, *continuation])
        return sum(float(scores[len(prompt) + i - 1, token]) for i, token in enumerate(continuation))

    def margin(self, prompt, answer, foil, patch=None, basis=None):
        return self.log_prob(prompt, answer, patch, basis) - self.log_prob(prompt, foil, patch, basis)


def setter(head, values, basis):
    def change(state):
        size = state.shape[1] // 4
        columns = slice(None) if head is None else slice(head * size, (head + 1) * size)
        for position, value in values.items():
            if basis is None:
                state[position, columns] = value[columns]
            else:
                state[position] += torch.linalg.pinv(basis) @ basis @ (value - state[position])

    return change
