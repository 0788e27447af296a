"""Generation: every arm's rows in one batch, which finished rows leave and waiting ones join."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from editledger.engine.core import Engine
from editledger.engine.kv_cache import KvCache
from editledger.engine.plain_cache import PlainCache, companies
from editledger.engine.prefix_cache import by_opening
from editledger.engine.score import not_finite
from editledger.engine.updates import Updates
from editledger.models.tokens import Ids, Request


@dataclass(frozen=True)
class _Row:
    """One request under one arm."""

    reply: Ids
    budget: int
    chance: random.Random | None
    """The row's own stream, so that its draws do not depend on its company."""


def decode(engine: Engine, updates: Updates, requests: Sequence[Request], temperature: float = 0) -> list[list[Ids]]:
    """Each request's reply under each arm, with the token that ended it."""
    for request in requests:
        engine.tokens.admit([request.prompt], request.budget - 1)
    groups = companies(engine, requests) if engine.plain else by_opening([r.prompt for r in requests], updates.arms)
    replies: dict[int, list[Ids]] = {}
    for members in groups:
        decoded = _decode_together(engine, updates, [requests[i] for i in members], temperature)
        replies.update(zip(members, decoded, strict=True))
    return [replies[i] for i in range(len(requests))]


def _decode_together(
    engine: Engine, updates: Updates, requests: Sequence[Request], temperature: float
) -> list[list[Ids]]:
    replies: list[list[Ids]] = [[[] for _ in range(updates.arms)] for _ in requests]
    length = max(len(request.prompt) + request.budget for request in requests)
    cache = (PlainCache if engine.plain else KvCache)(engine, updates, [request.prompt for request in requests], length)
    waiting = sorted(range(len(requests)), key=lambda i: requests[i].prompt)
    rows: list[_Row] = []
    stops = engine.tokens.stops
    while waiting or rows:
        room = cache.room() if waiting else 0
        if room:
            joining, waiting = waiting[:room], waiting[room:]
            scores = cache.join([requests[i].prompt for i in joining])
            for arm, i in product(range(updates.arms), joining):
                chance = random.Random(requests[i].seeds[arm]) if temperature else None
                rows.append(_Row(replies[i][arm], requests[i].budget, chance))
        else:
            scores = cache.step(np.array([row.reply[-1] for row in rows]))
        scored = rows[-len(scores) :]
        for row, token in zip(scored, _choose(scores, scored, temperature), strict=True):
            row.reply.append(token)
        going = [i for i, row in enumerate(rows) if row.reply[-1] not in stops and len(row.reply) < row.budget]
        cache.keep(going)
        rows = [rows[i] for i in going]
    return replies


def _choose(scores: Tensor, rows: list[_Row], temperature: float) -> list[int]:
    """The tokens are all that a step brings to the host."""
    if temperature:
        chances = (scores.float() / temperature).softmax(-1)
        if not chances.is_cuda:  # Apple's MPS has no float64
            chances = chances.cpu()
        cumulative = chances.double().cumsum(-1)
        draws = cumulative.new_tensor([[row.chance.random()] for row in rows if row.chance])
        telling = cumulative[:, -1]
        tokens = torch.searchsorted(cumulative, draws * telling[:, None], right=True)[:, 0]
    else:
        tokens = Engine.best(scores)
        telling = scores.gather(1, tokens[:, None])[:, 0]
    chosen: list[int] = tokens.where(telling.isfinite(), -1).tolist()
    if -1 in chosen:
        raise not_finite()
    return chosen
