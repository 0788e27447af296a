"""The NP/Z assay over any patching library: all of a split's sequences in one batch for each block."""

import hashlib
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from benchmark.child import Clock, Json
from benchmark.peers.common import load_tokenizer, log_probs, padded, raw

_RANDOM = ("random1", "random2", "random3")
Array = Any
"""Of numpy."""
Place = tuple[Tensor, Tensor]
"""Rows and positions."""


class Patcher(Protocol):
    model: Any

    def outputs(self, ids: Tensor, blocks: int) -> list[Tensor]:
        """The outputs of the first so many blocks. No later block runs."""

    def patched(self, ids: Tensor, block: int, unpatched: Tensor, place: Place, values: Tensor) -> Tensor:
        """The last block's output, with these values in this block's."""

    def normed(self, hidden: Tensor) -> Tensor: ...


class _Split:
    """Scores are [family, verb, comma, completion]: optional before intransitive, and no comma before comma."""

    def __init__(self, patcher: Patcher, tokenizer: Any, families: list[Json]) -> None:
        self.patcher, self.tokenizer = patcher, tokenizer
        self.families = sorted(families, key=lambda family: family["name"])
        items = [(text, family) for family in self.families for text in family["prefixes"].values()]
        starts = torch.tensor([len(ids) for ids in raw(tokenizer, [text for text, _ in items])]).repeat_interleave(2)
        wholes = raw(tokenizer, [text + family[side] for text, family in items for side in ("main", "object")])
        ids, self.ids = padded(wholes, value=-1), padded([whole[:-1] for whole in wholes])
        self.nouns = torch.arange(len(ids)), starts - 1
        self.scored = (ids[:, 1:] >= 0) & (torch.arange(1, ids.shape[1]) >= starts[:, None])
        self.targets = ids[:, 1:][self.scored]

        layers = patcher.model.config.get_text_config().num_hidden_layers
        self.outputs = patcher.outputs(self.ids, layers)
        tokens = self._token_scores(self.outputs[-1])
        self.baseline = self._margins(tokens)
        opened = raw(tokenizer, [f"{text} {family['main'].split()[0].rstrip('.,;:!?')}" for text, family in items])
        first_word = torch.arange(1, ids.shape[1]) < torch.tensor([len(ids) for ids in opened])[:, None]
        self.first_word = (tokens[::2] * first_word).sum(1).view(-1, 2, 2).numpy()
        self._cross: dict[int, Array] = {}

    def _token_scores(self, hidden: Tensor) -> Tensor:
        scores = log_probs(self.patcher.model, self.patcher.normed(hidden[self.scored]))
        return torch.zeros(self.ids.shape).masked_scatter(self.scored, scores.gather(1, self.targets[:, None])).double()

    @staticmethod
    def _margins(tokens: Tensor) -> Array:
        sums = tokens.sum(1).view(-1, 2, 2, 2).numpy()
        return sums[..., 0] - sums[..., 1]

    def _states(self, block: int) -> Tensor:
        return self.outputs[block][self.nouns].view(len(self.families), 2, 2, 2, -1)

    def _shifts(self, block: int, values: Tensor) -> Array:
        hidden = self.patcher.patched(self.ids, block, self.outputs[block], self.nouns, values.flatten(0, 3))
        return self._margins(self._token_scores(hidden)) - self.baseline

    def _into(self, block: int, values: Tensor) -> Array:
        """[family, recipient], toward the comma reading and beyond the intransitive verb's."""
        shifts = self._shifts(block, values)
        return (shifts[:, 0] - shifts[:, 1]) * [1, -1]

    def cross(self, block: int) -> Array:
        if block not in self._cross:
            self._cross[block] = self._into(block, self._states(block).flip(2))
        return self._cross[block]

    def effects(self, block: int, seed: int) -> dict[str, Array]:
        states = self._states(block)
        if np.abs(self._shifts(block, states)).max() > 1e-4:
            raise RuntimeError("An identity patch moved a score.")
        own = states.float()
        wanted = (own.flip(2) - own).norm(dim=-1, keepdim=True)

        def control(direction: Tensor) -> Array:
            values = own + direction * (wanted / direction.norm(dim=-1, keepdim=True))
            return self._into(block, values.to(states.dtype)).mean(1)

        others = raw(self.tokenizer, [text for family in self.families for text in family["lexical"].values()])
        ends = torch.arange(len(others)), torch.tensor([len(ids) - 1 for ids in others])
        donors = self.patcher.outputs(padded(others), block + 1)[block][ends]
        lexical = control(donors.unflatten(0, (-1, 2, 2, 1)).float() - own)
        random = np.mean([control(self._gaussians(seed, block, name, own.shape[-1])) for name in _RANDOM], 0)
        cross = self.cross(block)
        return {
            "baseline_interaction": _interaction(self.baseline),
            "verb_interaction": _interaction(self.first_word),
            "patch_interaction": cross.mean(1),
            "patch_into_no_comma": cross[:, 0],
            "patch_into_comma": cross[:, 1],
            "lexical_interaction": lexical,
            "random_interaction": random,
            "over_lexical": cross.mean(1) - lexical,
            "over_random": cross.mean(1) - random,
        }

    def _gaussians(self, seed: int, block: int, name: str, width: int) -> Tensor:
        """Seeded as editledger seeds them, so that the controls can be compared too."""
        labels = [f"{seed} {f['name']} {block} into {to} {name}" for f in self.families for to in ("no comma", "comma")]
        seeds = [int(hashlib.sha256(label.encode()).hexdigest(), 16) for label in labels]
        draws = np.stack([np.random.default_rng(each).standard_normal(width, np.float32) for each in seeds])
        return torch.from_numpy(draws).view(-1, 1, 2, 1, width)


def _interaction(values: Array) -> Array:
    return (values[:, 0, 1] - values[:, 0, 0]) - (values[:, 1, 1] - values[:, 1, 0])


def _interval(values: Array) -> list[float]:
    draws = np.random.default_rng(0).integers(len(values), size=(10_000, len(values)))
    return [float(values.mean()), *np.percentile(values[draws].mean(1), [2.5, 97.5]).tolist()]


def run(patcher: Patcher, job: Json, clock: Clock) -> Json:
    tokenizer = load_tokenizer(job)
    clock.loaded()

    def split(name: str, count: int | None = None) -> _Split:
        return _Split(patcher, tokenizer, [family for family in job["families"] if family["split"] == name][:count])

    with torch.inference_mode():
        split("dev", 1).cross(0)
        with clock.timing():
            dev = split("dev")
            curve = [_interval(dev.cross(block).mean(1)) for block in range(len(dev.outputs) - 1)]
            block = int(np.argmax([mean for mean, _, _ in curve]))
            measures = {
                f"{name}.{measure}": _interval(values)
                for name, own in (("dev", dev), ("test", split("test")))
                for measure, values in own.effects(block, job["seed"]).items()
            }
    return {"block": block, "curve": curve, "measures": measures}
