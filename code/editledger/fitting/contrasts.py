"""The directions of the residual stream that set one set of prompts apart from another."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from editledger.errors import BadInput
from editledger.fitting.algebra import outside, top_directions, unit
from editledger.fitting.study import Study
from editledger.models.positions import Point, split_of
from editledger.recipes.base import Contrasted


@dataclass(frozen=True)
class Sides:
    """The last position of each prompt, by split."""

    positive: dict[str, list[Point]]
    negative: dict[str, list[Point]]
    paired: bool

    def states(self, study: Study, layers: Sequence[int]) -> dict[int, "States"]:
        groups = [side[split] for split in ("fit", "check") for side in (self.positive, self.negative)]
        found = study.residual([point for group in groups for point in group], layers)
        states = {}
        for layer in layers:
            positive, negative, held_positive, held_negative = found[layer].double().split(list(map(len, groups)))
            states[layer] = States(layer, positive, negative, held_positive, held_negative, self.paired)
        return states


@dataclass(frozen=True)
class States:
    """The residual stream as it leaves one block, a row for each prompt."""

    layer: int
    positive: Tensor
    negative: Tensor
    held_positive: Tensor
    held_negative: Tensor
    paired: bool

    @property
    def differences(self) -> Tensor:
        return self.positive - (self.negative if self.paired else self.negative.mean(0))

    def basis(self, rank: int, spared: Tensor) -> Tensor:
        """The difference of the means, then the strongest of the other differences, all clear of `spared`."""
        differences = outside(self.differences, spared)
        mean = differences.mean(0, keepdim=True)
        if mean.norm() <= 1e-6 * self.positive.norm(dim=1).mean():
            raise BadInput(f"The two sets of prompts make no difference at layer {self.layer}. Choose a later one.")
        if rank == 1:
            return unit(mean)
        rest, _ = top_directions(outside(differences, unit(mean)), rank - 1, "the prompts' other differences")
        return torch.cat([unit(mean), rest])

    def shift(self, *, principal: bool) -> Tensor:
        """The difference of the means, or its part along the strongest direction of the single differences."""
        [direction] = self.basis(1, self.positive[:0])
        if principal:
            [direction], _ = top_directions(self.differences, 1, "the prompts' differences")
        return torch.mul(self.differences.mean(0) @ direction, direction)

    def diagnostics(self, direction: Tensor) -> dict[str, float]:
        """`auc` is how often a held-out positive prompt lies further along the direction than a negative one."""
        ahead = (self.held_positive @ direction)[:, None] - self.held_negative @ direction
        return {
            "auc": float((ahead.sign() + 1).mean() / 2),
            "fit_prompts": len(self.positive) + len(self.negative),
            "check_prompts": len(self.held_positive) + len(self.held_negative),
        }


def sides_of(recipe: Contrasted, study: Study) -> Sides:
    if recipe.positive and recipe.negative:
        positive, negative = (_prompts(study, own, recipe.chat) for own in (recipe.positive, recipe.negative))
        sides = Sides(positive, negative, paired=False)
    else:
        pairs = recipe.pairs_by_split(study)
        chat = recipe.chat and bool(recipe.pairs and study.tokenizer.chat_template)
        positive = {split: study.ends([pair.positive for pair in own], chat=chat) for split, own in pairs.items()}
        negative = {split: study.ends([pair.negative for pair in own], chat=chat) for split, own in pairs.items()}
        sides = Sides(positive, negative, paired=True)
    if not (sides.positive["fit"] and sides.negative["fit"]):
        raise BadInput("Every prompt of one side fell in the check split. Give more prompts.")
    return sides


def _prompts(study: Study, relative: str, chat: bool) -> dict[str, list[Point]]:
    tasks = study.tasks(relative)
    if tasks[0].kind != "generation":
        raise BadInput(f"{relative} must hold prompts: one on each line, or in a column `prompt` or `messages`.")
    by_split = {split: [task for task in tasks if split_of(task.id) == split] for split in ("fit", "check")}
    return {split: study.before_replies(own, chat=chat) for split, own in by_split.items()}
