"""Items as tokens, with the positions at which their two prompts line up, and the sites that a base has."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from editledger.engine.patching import Question, Tap
from editledger.errors import BadInput, some
from editledger.experiments.patching.schema import Part, Patching, Positions
from editledger.experiments.patching.sites import Site
from editledger.formats.patching_items import Item, Prompt
from editledger.models.architectures import Architecture
from editledger.models.checkpoint import Checkpoint
from editledger.models.skeleton import model_config
from editledger.models.tokens import Ids, Tokens

_ATTENTION = re.compile(r"(?<!linear_)(attn|attention)\.\w+$|mixer\.o_proj$")
"""A recurrent or convolutional mixer stands where attention does, but has no such heads."""


@dataclass(frozen=True)
class Side:
    """One of an item's two prompts."""

    question: Question
    positions: dict[str, Sequence[int]]
    """The tokens that "last", "all", a token's index or a span's name stands for."""


@dataclass(frozen=True)
class Aligned:
    """An item that is ready to be patched."""

    item: Item
    clean: Side
    corrupt: Side


def align(tokens: Tokens, items: Sequence[Item], assay: Patching) -> list[Aligned]:
    """Refuses items that do not line up as the assay's `positions` need."""
    wanted = {assay.positions_of(part) for part in assay.sites}
    aligned: list[Aligned] = []
    for item in items:
        try:
            clean, corrupt = (_side(tokens, item, prompt, wanted) for prompt in (item.clean, item.corrupt))
        except BadInput as error:
            raise BadInput(f"Item {item.id}: {error}") from None
        aligned.append(Aligned(item, clean, corrupt))
        if "each" in wanted or ("all" in wanted and not assay.ablates):
            _require_length(tokens, item, clean, "its corrupt prompt", corrupt)
        if "each" in wanted:
            _require_length(tokens, item, clean, f"that of item {items[0].id}", aligned[0].clean)
        if "spans" in wanted:
            _require_spans(item, items[0])
    return aligned


def _side(tokens: Tokens, item: Item, prompt: Prompt, wanted: set[Positions]) -> Side:
    (answered, start), (foiled, _) = tokens.continued([(prompt.text, item.answer), (prompt.text, item.foil)])
    tokens.admit([answered, foiled])
    if answered == foiled:
        raise BadInput("its answer and its foil are the same tokens. Change one.")
    positions: dict[str, Sequence[int]] = {"last": [start - 1], "all": range(start)}
    if "each" in wanted:
        positions |= {str(index): [index] for index in range(start)}
    if "spans" in wanted:
        positions |= _span_tokens(tokens, prompt, start)
    return Side(Question(answered[:start], answered[start:], foiled[start:]), positions)


def _span_tokens(tokens: Tokens, prompt: Prompt, length: int) -> dict[str, Sequence[int]]:
    """A token belongs to a span if any of its characters does."""
    encoded = tokens.tokenizer(prompt.text, add_special_tokens=False, return_offsets_mapping=True)
    offsets = encoded.get("offset_mapping")
    if not offsets:
        raise BadInput('this tokenizer does not say where its tokens lie. Use other `positions` than "spans".')
    numbered = list(enumerate(offsets, length - len(offsets)))  # a BOS may come first
    return {
        name: [index for index, (begin, end) in numbered if begin < stop and end > start]
        for name, (start, stop) in prompt.spans.items()
    }


def _require_length(tokens: Tokens, item: Item, clean: Side, other_name: str, other: Side) -> None:
    ours, theirs = clean.question.prompt, other.question.prompt
    if len(ours) != len(theirs):
        raise BadInput(
            f"Item {item.id} does not line up: its clean prompt has {len(ours)} tokens, and {other_name} has "
            f"{len(theirs)}.\n  {'|'.join(_pieces(tokens, ours))}\n  {'|'.join(_pieces(tokens, theirs))}\n"
            'Reword it, or mark what corresponds, as in [[subject:the old mill]], and set positions = "spans".'
        )


def _require_spans(item: Item, first: Item) -> None:
    if not item.clean.spans:
        raise BadInput(f"Item {item.id} marks no span. Mark one in both prompts, as in [[subject:the old mill]].")
    differing = item.clean.spans.keys() ^ first.clean.spans.keys()
    if differing:
        raise BadInput(
            f"Items {first.id} and {item.id} do not both mark {some(sorted(differing), 5)}. "
            "Mark the same spans in every item."
        )


def _pieces(tokens: Tokens, ids: Ids) -> list[str]:
    return [tokens.decode([token]) for token in ids]


def positions_in_turn(assay: Patching, part: Part, example: Aligned) -> list[str]:
    """The columns of a part's map, as its sites name them."""
    match assay.positions_of(part):
        case "each":
            return [str(index) for index in example.clean.positions["all"]]
        case "spans":
            return [*example.item.clean.spans, "last"]
        case _:
            return [""]


def sites_of(checkpoint: Checkpoint, assay: Patching, example: Aligned) -> list[Site]:
    """Every cell of the sweep, by layer. A layer that lacks a part, as hybrids' do, has no site of it."""
    heads = getattr(model_config(checkpoint).get_text_config(), "num_attention_heads", None) or 0
    sites = []
    for layer, part in product(range(checkpoint.layers), assay.sites):
        try:
            tap = tap_of(checkpoint.architecture, part, layer)
        except BadInput:
            continue
        positions = positions_in_turn(assay, part, example)
        if part != "head":
            sites += [Site(part, layer, None, position) for position in positions]
        elif _ATTENTION.search(tap.path):
            sites += [Site(part, layer, head, position) for position in positions for head in range(heads)]
    for part in assay.sites:
        if not any(site.part == part for site in sites):
            raise BadInput(f"This base has no {part!r} to patch. Remove it from `sites`.")
    return sites


def tap_of(architecture: Architecture, part: Part, layer: int) -> Tap:
    """Heads stand side by side in the input of attention's writer, however many keys they share."""
    if part == "head":
        return Tap(architecture.writer(layer, "attn"), "input")
    return Tap(architecture.site(layer, part))
