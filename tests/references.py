"""The plain calculations that tests of several parts compare with."""

import numpy as np

import tiny

DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}


def greedy(model, prompt, budget):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + budget and (len(tokens) == len(prompt) or tokens[-1] != 1):
        tokens.append(int(tiny.plain_log_probs(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def dense(factors):
    return factors.b.astype(np.float64) @ factors.a.astype(np.float64)


def chat(prompt):
    return tiny.tokenizer().apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)[
        "input_ids"
    ]


def ids(text):
    return tiny.tokenizer().encode(text, add_special_tokens=False)
