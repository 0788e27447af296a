"""One loaded base, and the few ways in which the schedulers reach into it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from editledger.engine import experts
from editledger.engine.attention import chosen_kernels
from editledger.errors import BadInput, Unfinished
from editledger.models.architectures import HEAD as HEAD
from editledger.models.architectures import is_experts
from editledger.models.checkpoint import Checkpoint
from editledger.models.devices import free_bytes, ran_out
from editledger.models.memory import reusing_buffers
from editledger.models.tokens import Tokens

Hook = tuple[str, Callable[[Tensor, Tensor], Tensor]]
"""A module's path, and a function from its input and output to its new output."""
BlockCall = tuple[tuple[Any, ...], dict[str, Any]]
T = TypeVar("T")

_LOGITS = {"cpu": 7_500_000, "cuda": 1 << 27}
"""In memory at once: on a CPU, what its last-level cache holds."""
_HEAD_ROWS = 64
"""At least, however large the vocabulary. With fewer, the product waits for the head's weights to be read."""
_FARTHEST = 1 << 20
_STATES = 1 << 26
"""Hidden values in one tree, unless a single sequence has more."""


class Engine:
    """A loaded base: its blocks, hooks on its modules, and the sizes of batch that its device can take."""

    def __init__(self, model: Any, checkpoint: Checkpoint, tokens: Tokens) -> None:
        self.model = model
        self.checkpoint = checkpoint
        self.tokens = tokens
        self.architecture = checkpoint.architecture
        self.modules: dict[str, Any] = dict(model.named_modules())
        self.modules[HEAD] = model.get_output_embeddings()
        for path in filter(is_experts, self.architecture.matrices):  # a bare parameter, reached through its module
            self.modules[path] = self.modules[path.removesuffix(".down_proj")]
        self.blocks = list(self.modules[self.architecture.blocks])
        self.config = model.config.get_text_config()
        self.dtype: torch.dtype = model.dtype
        self.hidden_size: int = getattr(self.config, "hidden_size", None) or checkpoint.matrix(HEAD).shape[1]
        self.heads: int = getattr(self.config, "num_attention_heads", None) or 1
        self.context: int = min(getattr(self.config, "max_position_embeddings", None) or _FARTHEST, _FARTHEST)
        """The most positions that it reads."""
        self.device: torch.device = model.get_input_embeddings().weight.device
        """Where inputs, results and the tensors that hooks see lie, even if the blocks span several cards."""
        self.devices = list(dict.fromkeys([self.device, *(own.device for own in model.parameters())]))
        self._batch_divisor = 1
        self._linear_experts: set[str] = set()
        self.beside: Engine | None = None
        """The whole model that ran last as an arm on this base."""
        self.arm: object = None
        """If this is such a model, the settings that identify it."""

        layers = len(self.blocks)
        self.layer_types: list[str] = getattr(self.config, "layer_types", None) or ["full_attention"] * layers
        # Gemma 4's last layers read the keys and values of the last earlier layer of their type.
        own = layers - (getattr(self.config, "num_kv_shared_layers", 0) or 0)
        lender = {kind: layer for layer, kind in enumerate(self.layer_types[:own])}
        self.kv_source = [layer if layer < own else lender[self.layer_types[layer]] for layer in range(layers)]

        # The rest is learnt from the model by `start_engine`.
        self.attention = "eager"
        self.plain: str | None = None
        """Why this base runs as plain batches, if it does."""
        self.keeps_cache = False
        """Plain batches may decode on the model's own cache."""
        self.pads = False
        """Plain batches may hold prompts of different lengths."""
        self.windows: list[int | None] = [None] * layers
        self.kv_widths: dict[int, int] = {}
        """Values that one token adds to each layer's cache."""
        self.rotary_switch: int | None = None
        """A sequence with more tokens than this has another rotary table throughout."""
        self.block_extras: int | None = None
        """How many values a block returns after its state, if it returns a tuple."""
        self.bypassed: set[str] = set()
        """Matrices whose weights the model uses without calling their modules."""

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def use_attention(self, name: str) -> None:
        """The attribute is private. Were it renamed, attention would stay eager and the base run as plain batches."""
        self.model.config._attn_implementation = self.attention = name

    def owns_cache(self, layer: int) -> bool:
        return self.kv_source[layer] == layer

    def past_switch(self, length: int) -> bool:
        return self.rotary_switch is not None and length > self.rotary_switch

    @cached_property
    def widest(self) -> int:
        """The longest activation inside a block."""
        return max(
            max(self.checkpoint.matrix(path).shape) for path in self.architecture.matrices if not is_experts(path)
        )

    @contextmanager
    def hooked(self, hooks: Iterable[Hook]) -> Iterator[None]:
        """Weights are never touched, and no hook outlives the block, even after an exception."""
        with ExitStack() as stack:
            for path, hook in hooks:
                call = partial(_call, hook, self.device, is_experts(path))
                stack.enter_context(self._hookable(path).register_forward_hook(call, with_kwargs=True))
            yield

    def _hookable(self, path: str) -> Any:
        if path not in self.modules:
            raise BadInput(f"The loaded base has no module {path}.")
        if path in self.bypassed:
            raise BadInput(f"This base never calls {path} as a module, so no adapter reaches it. Leave it out.")
        if is_experts(path) and path not in self._linear_experts:
            experts.require_linear(path, self.modules[path])
            self._linear_experts.add(path)
        return self.modules[path]

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        placed = {} if positions is None else {"position_ids": positions}
        logits: Tensor = self.model(input_ids=tokens, use_cache=False, **placed).logits
        return logits.to(self.device)

    def block_calls(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, list[BlockCall]]:
        """The embeddings, and the further arguments with which the model would call each block."""
        embeddings: list[Tensor] = []
        calls: list[BlockCall] = []

        def note(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            embeddings.append(hidden_states)
            calls.append((args, kwargs))
            if len(calls) == len(self.blocks):
                raise Enough
            return hidden_states

        with suppress(Enough), self._instead_of_blocks(note):
            self.forward(tokens[None], positions[None])
        shared = calls[0][1].get("shared_kv_states")
        if shared is not None:
            shared.update(dict.fromkeys(self.layer_types, (self.tensor([]),) * 2))  # ours are read instead
        return embeddings[0], calls

    def run_block(self, layer: int, hidden: Tensor, call: BlockCall) -> Tensor:
        output = self.blocks[layer](hidden, *call[0], **call[1])
        state: Tensor = output if self.block_extras is None else output[0]
        return state.to(self.device)

    def logits(self, hidden: Tensor) -> Tensor:
        """The model's own final norm, head and softcap on the last block's output."""
        with self._instead_of_blocks(lambda *_, **__: hidden[:, None]):
            return self.forward(hidden.new_zeros((len(hidden), 1), dtype=torch.long))[:, 0].float()

    def head_input(self, hidden: Tensor) -> Tensor:
        """The last block's output after the final norm. The head itself does not run."""
        seen: list[Tensor] = []

        def note(_module: Any, args: tuple[Tensor, ...]) -> None:
            seen.append(args[0])
            raise Enough

        with suppress(Enough), self.modules[HEAD].register_forward_pre_hook(note):
            self.logits(hidden)
        return seen[0].flatten(0, -2).to(self.device)

    def blocks_to_reach(self, modules: dict[str, int]) -> int:
        """How many blocks must run for these modules, each given with its layer, to have run."""
        return len(self.blocks) if HEAD in modules else max(modules.values()) + 1

    @staticmethod
    def best(scores: Tensor) -> Tensor:
        # numpy's argmax is vectorised on the CPU, and torch's is not.
        return torch.from_numpy(scores.float().numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)

    @contextmanager
    def _instead_of_blocks(self, function: Callable[..., Tensor]) -> Iterator[None]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            state = function(*args, **kwargs)
            return state if self.block_extras is None else (state, *[None] * self.block_extras)

        own = [vars(block).get("forward") for block in self.blocks]  # accelerate's, if the base spans cards
        for block in self.blocks:
            vars(block)["forward"] = forward
        try:
            yield
        finally:
            for block, before in zip(self.blocks, own, strict=True):
                del vars(block)["forward"]
                if before:
                    vars(block)["forward"] = before

    @property
    def head_rows(self) -> int:
        fitting = _LOGITS.get(self.device.type, 1 << 24) // self.tokens.vocabulary
        return max(1, max(_HEAD_ROWS, fitting) // self._batch_divisor)

    @property
    def chunk_tokens(self) -> int:
        return max(16, (512 if self.device.type == "cpu" else 4096) // self._batch_divisor)

    @property
    def tree_tokens(self) -> int:
        return max(1, min(_STATES // self.hidden_size, 1 << 16) // self._batch_divisor)

    def spare_bytes(self) -> int:
        """What a scheduler may take for its cache."""
        if self.device.type != "cuda":
            return free_bytes(self.device) // 3 // self._batch_divisor
        fullest = min(map(free_bytes, self.devices))  # the cache is spread as evenly as the blocks are
        return int(0.7 * fullest * len(self.devices)) // self._batch_divisor

    def within_memory(self, work: Callable[[], T], *, gradients: bool = False) -> T:
        """Do the work, all over again in smaller batches whenever memory runs out.

        It runs in inference mode, unless it takes `gradients`.
        """
        while True:
            try:
                with torch.inference_mode(not gradients), reusing_buffers(), chosen_kernels():
                    return work()
            except (MemoryError, RuntimeError) as error:
                if not ran_out(error):
                    raise
            if self._batch_divisor >= 256:
                raise Unfinished("Memory ran out even with the smallest batches. Free some, and repeat the command.")
            self._batch_divisor *= 2


class Enough(Exception):
    """Ends a forward pass whose remainder nobody needs."""


def _call(
    hook: Callable[[Tensor, Tensor], Tensor],
    device: torch.device,
    routed: bool,
    module: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    output: Any,
) -> Any:
    if routed:
        x = experts.routed_input(module, *args, *kwargs.values())
    else:
        x = args[0] if args else kwargs["hidden_states"]
    y = output if isinstance(output, Tensor) else output[0]  # some modules return more than their state
    changed = hook(x.to(device), y.to(device)).to(y.device)
    return changed if y is output else type(output)([changed, *output[1:]])
