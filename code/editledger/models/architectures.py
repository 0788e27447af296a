"""A base's blocks, writers and post-writer norms, found from the names of its stored tensors."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from editledger.errors import BadInput
from editledger.models.families import FAMILIES, Family
from editledger.models.stored import Stored
from editledger.record.files import Json

HEAD = "lm_head"
"""The output matrix's path here, whatever its name in the model."""

_BLOCK = re.compile(r"((?:[^.]+\.)*?(?:layers|h|blocks))\.(\d+)\.(.+)")
_TOWER = re.compile(r"vis(ion|ual)|image|audio|speech|encoder|projector|mtp")
_WRAPPERS = {"base_model", "model", "language_model", "transformer", "layers", "h"}
"""Checkpoints and adapters spell the way to the text blocks with these, in several styles."""

_WRITERS = {
    # Linear, recurrent and convolutional mixers stand where attention does, and count as it.
    "attn": re.compile(
        r"((self_|linear_)?attn|\w*attention|attn\.attention|conv|temporal_block)"
        r"\.(o_proj|out_proj|c_proj|dense|Wo|linear_out)|mixer\.o_proj"
    ),
    "mlp": re.compile(
        r"((mlp|feed_forward|ffn|mlp_block|shared_mlp|mixer)\.)?(shared_(experts?|mlp)\.)?"
        r"(down_proj|c_proj|dense_4h_to_h|fc_out|fc2|w2|output_linear|Wo)"
    ),
    "experts": re.compile(r"(.+\.)?experts\.down_proj"),
}
_EXPERT = re.compile(r"((?:.+\.)?experts)\.(?:(\d+)\.)?(\w+)")
_MAMBA = "mamba.out_proj", "mixer.out_proj"
"""No writers: Mamba's fused kernels read these weights directly, past any adapter, and PEFT refuses them."""
_ROUTER = re.compile(r"(.+\.)?(gate|router)(\..+)?")
_POST_NORMS = {
    "post_self_attn_layernorm": ("post_self_attn_layernorm", "post_mlp_layernorm"),
    "post_feedforward_layernorm": ("post_attention_layernorm", "post_feedforward_layernorm"),
    "post_mlp_layernorm": ("post_attention_layernorm", "post_mlp_layernorm"),
    "post_norm1": ("post_norm1", "post_norm2"),
    "post_operator_norm": ("post_operator_norm", "post_ffn_norm"),
}
"""By a name that tells: the norms after attention and after the MLP.

`post_attention_layernorm` tells nothing, since it is also Llama's name for the norm before the MLP.
"""
_NAMES = {"attn": "attention", "mlp": "dense or shared MLP", "experts": "editable experts"}


@dataclass(frozen=True)
class Writer:
    """A matrix whose output joins the residual stream."""

    path: str
    layer: int
    kind: str
    """attn, mlp or experts."""


class Architecture:
    """Where a base's parts lie: under their paths in memory and in adapters, and under their stored names.

    The down projections of a block's experts count as one matrix, `experts.down_proj`, in which they stand side by
    side. Its input is each expert's activation times its routing weight, so its output is the mixture's.
    """

    def __init__(self, config: Json, tensors: Mapping[str, Stored], blocks: str | None = None) -> None:
        self.model_type: str = config.get("model_type", "")
        self.family = FAMILIES.get(self.model_type, Family())
        self.transposed = self.family.transposed
        stored_blocks = _text_blocks(tensors)
        if not stored_blocks:
            raise BadInput(
                f"Models of type {self.model_type!r} are not supported: no stack of decoder blocks was found. "
                "Choose a decoder-only language model."
            )
        self.blocks = blocks or self.family.blocks or _in_memory(stored_blocks)
        """The decoder's blocks, as named in memory and in adapters."""
        self._spellings = _WRAPPERS | {*stored_blocks.split("."), *self.blocks.split(".")}
        self._parts = self._parts_by_layer(tensors, stored_blocks)
        if config.get("num_nextn_predict_layers"):  # blocks for multi-token prediction follow, and are never loaded
            self._parts = self._parts[: config["num_hidden_layers"]]
        self.layers = len(self._parts)

        self.matrices: dict[str, list[str]] = {}
        """Each linear matrix of the blocks, in order, with its stored name: one, or one for each expert."""
        self.expert_inputs: list[str] = []
        """The stored names of the experts' other matrices, which count in the network's norm and are never edited."""
        self._writers: list[dict[str, list[str]]] = []
        for layer, parts in enumerate(self._parts):
            matrices = self._sort_matrices(parts, tensors)
            self.matrices |= {self._path(layer, part): matrices[part] for part in sorted(matrices)}
            self._writers.append({kind: self._of_kind(kind, matrices) for kind in _WRITERS})
        self.every_writer = [
            Writer(self._path(layer, part), layer, kind)
            for layer, writers in enumerate(self._writers)
            for kind, parts in writers.items()
            for part in parts
        ]
        self.attn = self._usual("attn") or "self_attn.o_proj"
        """Attention's writer within a block. A hybrid has others too."""
        self.mlp = self._usual("mlp") or "mlp.down_proj"

    def writer(self, layer: int, kind: str) -> str:
        """The path of a block's writer of this kind, which it must have."""
        if not 0 <= layer < self.layers:
            raise BadInput(f"Layer {layer} is out of range: this model has layers 0-{self.layers - 1}.")
        if not self._writers[layer][kind]:
            raise BadInput(f"Layer {layer} of this {self.model_type} base has no {_NAMES[kind]}.")
        return self._path(layer, self._writers[layer][kind][0])

    def writers(self, layers: Iterable[int], kinds: Iterable[str]) -> tuple[list[Writer], list[str]]:
        """The writers of these kinds that these layers have, and a sentence for each kind that is left out."""
        chosen, asked = sorted(set(layers)), set(kinds)
        if chosen[-1] >= self.layers:
            raise BadInput(
                f"Layer {chosen[-1]} is out of range: this model has layers 0-{self.layers - 1}. Change `layers`."
            )
        found = [writer for writer in self.every_writer if writer.layer in chosen and writer.kind in asked]
        left_out = []
        for kind in _WRITERS:
            lacking = [layer for layer in chosen if not self._writers[layer][kind]]
            if kind in asked and lacking:
                left_out.append(f"There is no {_NAMES[kind]} in {_spans(lacking)}.")
        routed = [layer for layer in chosen if self._writers[layer]["experts"]]
        if routed and "mlp" in asked and "experts" not in asked:
            left_out.append(f'The experts of {_spans(routed)} are left out. Add "experts" to `writers` to edit them.')
        mamba = [layer for layer in chosen if any(part in self._parts[layer] for part in _MAMBA)]
        if mamba and "attn" in asked:
            left_out.append(f"The Mamba mixers of {_spans(mamba)} are left out, since adapters do not reach them.")
        if not found:
            raise BadInput(f"This {self.model_type} base has none of the chosen `writers`. {' '.join(left_out)}")
        return found, left_out

    def site(self, layer: int, site: str) -> str:
        """The module whose output is a block's state, or what its attention or its MLP adds to that state."""
        if site == "block":
            return f"{self.blocks}.{layer}"
        for telling, (attn, mlp) in _POST_NORMS.items():
            if telling in self._parts[layer]:
                return self._path(layer, attn if site == "attn" else mlp)
        experts = [part for part in self._parts[layer] if _EXPERT.fullmatch(part)]
        if site == "mlp" and experts:
            [mixture, *others] = {part.partition(".")[0] for part in (*experts, *self._writers[layer]["mlp"])}
            if others:
                raise BadInput(f"In layer {layer}, no one module sums the experts and the shared MLP. Patch the block.")
            return self._path(layer, mixture)
        return self.writer(layer, site)

    def own_path(self, name: str) -> str | None:
        """A module of the text blocks, as an adapter from any program spells it, by its path here."""
        match = _BLOCK.fullmatch(name)
        if not match or not self._spellings.issuperset(match[1].split(".")):
            return None
        return self._path(int(match[2]), self._renamed(match[3]))

    def bare_name(self, name: str) -> str:
        """A tensor's name without the wrappers in which programs that save the same model differ."""
        parts = (self.own_path(name) or name).split(".")
        return ".".join(part for part in parts if part not in _WRAPPERS)

    def _path(self, layer: int, part: str) -> str:
        return f"{self.blocks}.{layer}.{part}"

    def _renamed(self, part: str) -> str:
        for stored, loaded in self.family.renames.items():
            if f"{part}.".startswith(f"{stored}."):
                return loaded + part.removeprefix(stored)
        return part

    def _parts_by_layer(self, names: Iterable[str], stored_blocks: str) -> list[dict[str, str]]:
        """For each block, its tensors' stored names by their modules' names in memory."""
        found: dict[int, dict[str, str]] = {}
        for name in names:
            match = _BLOCK.fullmatch(name)
            if match and match[1] == stored_blocks:
                part = self._renamed(match[3].removesuffix(".weight"))
                found.setdefault(int(match[2]), {})[part] = name
        return [found.get(layer, {}) for layer in range(max(found) + 1)]

    def _sort_matrices(self, parts: dict[str, str], tensors: Mapping[str, Stored]) -> dict[str, list[str]]:
        """A block's editable matrices. Its experts' others go to `expert_inputs`."""
        routed = any(_EXPERT.fullmatch(part) for part in parts)
        matrices: dict[str, list[str]] = {}
        for part in sorted(parts, key=lambda part: (len(part), part)):  # so that expert 10 follows expert 9
            name = parts[part]
            dimensions = len(tensors[name].shape)
            expert = _EXPERT.fullmatch(part)
            if expert:
                if dimensions != (2 if expert[2] else 3):  # a bias or a norm
                    continue
                if expert[3] in ("down_proj", "w2") and self.family.experts_editable:
                    matrices.setdefault(f"{expert[1]}.down_proj", []).append(name)
                else:
                    self.expert_inputs.append(name)
            elif dimensions == 2 and name.endswith(".weight") and not (routed and _ROUTER.fullmatch(part)):
                matrices[part] = [name]
        return matrices

    def _of_kind(self, kind: str, parts: Iterable[str]) -> list[str]:
        named = {"attn": self.family.attn, "mlp": self.family.mlp}.get(kind)
        return _attention_first(part for part in parts if part == named or _WRITERS[kind].fullmatch(part))

    def _usual(self, kind: str) -> str | None:
        parts = _attention_first({part for writers in self._writers for part in writers[kind]})
        return parts[0] if parts else None


def in_block(path: str) -> tuple[int, str] | None:
    """The layer and the rest of a path that lies in a text block."""
    match = _BLOCK.fullmatch(path)
    return (int(match[2]), match[3]) if match and not _TOWER.search(match[1]) else None


def blocks_of(paths: Iterable[str]) -> str | None:
    """How these paths spell the list of blocks."""
    return next((match[1] for match in map(_BLOCK.fullmatch, paths) if match), None)


def layer_of(path: str) -> int | None:
    """The layer of a text block, or of a module inside one."""
    place = in_block(f"{path}.itself")
    return place[0] if place else None


def is_experts(path: str) -> bool:
    return bool(_WRITERS["experts"].fullmatch(path))


def in_tower(name: str) -> bool:
    """Whether a tensor serves only images, sound or drafting, which text never reaches."""
    return bool(_TOWER.search(name))


def _text_blocks(tensors: Mapping[str, Stored]) -> str | None:
    """The stored name of the largest list of blocks that is no tower."""
    sizes: Counter[str] = Counter()
    for name, stored in tensors.items():
        match = _BLOCK.fullmatch(name)
        if match and not _TOWER.search(match[1]):
            sizes[match[1]] += stored.end - stored.start
    return max(sizes, key=sizes.__getitem__, default=None)


def _in_memory(stored_blocks: str) -> str:
    if "language_model" in stored_blocks:
        return "model.language_model.layers"
    # These were saved from the decoder alone, without the class that adds the head.
    if stored_blocks in ("h", "blocks"):
        return f"transformer.{stored_blocks}"
    if stored_blocks in ("layers", "decoder.layers"):
        return f"model.{stored_blocks}"
    return stored_blocks


def _attention_first(parts: Iterable[str]) -> list[str]:
    return sorted(parts, key=lambda part: (not part.startswith("self_attn"), part))


def _spans(layers: list[int]) -> str:
    """As in "layers 0-2, 5"."""
    firsts = [layer for layer in layers if layer - 1 not in layers]
    lasts = [layer for layer in layers if layer + 1 not in layers]
    spans = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    return f"{'layer' if len(layers) == 1 else 'layers'} {', '.join(spans)}"
