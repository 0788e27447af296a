"""One loaded base, and the few ways in which the schedulers reach into it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from editledger.errors import BadInput, Unfinished
from editledger.models.checkpoint import Checkpoint
from editledger.models.memory import available, reusing_buffers
from editledger.models.tokens import Tokens

Hook = tuple[str, Callable[[Tensor, Tensor], Tensor]]
"""A module's path, and a function from its input and output to its new output."""
BlockCall = tuple[tuple[Any, ...], dict[str, Any]]
T = TypeVar("T")
HEAD = "lm_head"

_LOGITS = {"cpu": 7_500_000, "cuda": 1 << 27}
"""In memory at once: on a CPU, what its last-level cache holds."""
_HEAD_ROWS = 64
"""At least, however large the vocabulary. With fewer, the product waits for the head's weights to be read."""
_STATES = 1 << 26
"""Hidden values in one tree, unless a single sequence has more."""


class Engine:
    """A loaded base: its blocks, hooks on its modules, and the sizes of batch that its device can take."""

    def __init__(self, model: Any, checkpoint: Checkpoint, tokens: Tokens) -> None:
        self.model = model
        self.tokens = tokens
        self.architecture = checkpoint.architecture
        self.modules: dict[str, Any] = dict(model.named_modules())
        if self.architecture.blocks not in self.modules:
            raise BadInput(f"Models of type {model.config.model_type!r} are not supported.")
        self.modules[HEAD] = model.get_output_embeddings()
        self.blocks = list(self.modules[self.architecture.blocks])
        self.config = model.config.get_text_config()
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.plain: str | None = None
        """Why this base runs as plain batches, if it does."""
        self.kv_widths: dict[int, int] = {}
        """Values that one token adds to each layer's cache."""
        self._batch_divisor = 1

        layers = len(self.blocks)
        self.layer_types: list[str] = getattr(self.config, "layer_types", None) or ["sliding_attention"] * layers
        window = getattr(self.config, "sliding_window", None)
        self.windows: list[int | None] = [window if t == "sliding_attention" else None for t in self.layer_types]
        # Gemma 4's last layers read the keys and values of the last earlier layer of their type.
        own = layers - (getattr(self.config, "num_kv_shared_layers", 0) or 0)
        lender = {kind: layer for layer, kind in enumerate(self.layer_types[:own])}
        self.kv_source = [layer if layer < own else lender[self.layer_types[layer]] for layer in range(layers)]

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    @contextmanager
    def hooked(self, hooks: Iterable[Hook]) -> Iterator[None]:
        """Weights are never touched, and no hook outlives the block, even after an exception."""
        with ExitStack() as stack:
            for path, hook in hooks:
                if path not in self.modules:
                    raise BadInput(f"The loaded base has no module {path}.")
                stack.enter_context(self.modules[path].register_forward_hook(partial(_call, hook), with_kwargs=True))
            yield

    def forward(self, tokens: Tensor, positions: Tensor, **more: Any) -> Tensor:
        logits: Tensor = self.model(input_ids=tokens, position_ids=positions, use_cache=False, **more).logits
        return logits

    def block_calls(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, list[BlockCall]]:
        """The embeddings, and the further arguments with which the model would call each block."""
        embeddings: list[Tensor] = []
        calls: list[BlockCall] = []

        def note(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            embeddings.append(hidden)
            calls.append((args, kwargs))
            if len(calls) == len(self.blocks):
                raise Enough
            return hidden

        with suppress(Enough), self._instead_of_blocks(note):
            self.forward(tokens[None], positions[None])
        if (shared := calls[0][1].get("shared_kv_states")) is not None:
            shared.update(dict.fromkeys(self.layer_types, (self.tensor([]),) * 2))  # ours are read instead
        return embeddings[0], calls

    def logits(self, hidden: Tensor) -> Tensor:
        """The model's own final norm, head and softcap on the last block's output."""
        blank = hidden.new_zeros((1, len(hidden)), dtype=torch.long)
        with self._instead_of_blocks(lambda *_, **__: hidden[None]):
            return self.forward(blank, blank)[0].float()

    def head_input(self, hidden: Tensor) -> Tensor:
        """The last block's output after the final norm. The head itself does not run."""
        seen: list[Tensor] = []

        def note(_module: Any, args: tuple[Tensor, ...]) -> None:
            seen.append(args[0])
            raise Enough

        with suppress(Enough), self.modules[HEAD].register_forward_pre_hook(note):
            self.logits(hidden)
        return seen[0].flatten(0, -2)

    def blocks_to_reach(self, modules: dict[str, int]) -> int:
        """How many blocks must run for these modules, each given with its layer, to have run."""
        return len(self.blocks) if HEAD in modules else max(modules.values()) + 1

    @staticmethod
    def best(scores: Tensor) -> Tensor:
        # numpy's argmax is vectorised on the CPU, and torch's is not.
        return torch.from_numpy(scores.float().numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)

    @contextmanager
    def _instead_of_blocks(self, function: Callable[..., Tensor]) -> Iterator[None]:
        for block in self.blocks:
            vars(block)["forward"] = function
        try:
            yield
        finally:
            for block in self.blocks:
                del vars(block)["forward"]

    @property
    def head_rows(self) -> int:
        fitting = _LOGITS.get(self.device.type, 1 << 24) // self.tokens.vocabulary
        return max(1, max(_HEAD_ROWS, fitting) // self._batch_divisor)

    @property
    def chunk_tokens(self) -> int:
        return max(16, (512 if self.device.type == "cpu" else 4096) // self._batch_divisor)

    @property
    def tree_tokens(self) -> int:
        return max(1, min(_STATES // int(self.config.hidden_size), 1 << 16) // self._batch_divisor)

    def spare_bytes(self) -> int:
        """What a scheduler may take for its cache."""
        if self.device.type != "cuda":
            return available() // 3 // self._batch_divisor
        idle = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return int(0.7 * (torch.cuda.mem_get_info(self.device)[0] + idle)) // self._batch_divisor

    def within_memory(self, work: Callable[[], T], *, gradients: bool = False) -> T:
        """Do the work, all over again in smaller batches whenever memory runs out.

        It runs in inference mode, unless it takes `gradients`.
        """
        while True:
            try:
                with torch.inference_mode(not gradients), reusing_buffers():
                    return work()
            except (MemoryError, RuntimeError) as error:
                if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
                    raise
            if self._batch_divisor >= 256:
                raise Unfinished("Memory ran out even with the smallest batches. Free some, and repeat the command.")
            self._batch_divisor *= 2


class Enough(Exception):
    """Ends a forward pass whose remainder nobody needs."""


def _call(
    hook: Callable[[Tensor, Tensor], Tensor], _module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> Any:
    x = args[0] if args else kwargs["hidden_states"]
    if isinstance(output, Tensor):
        return hook(x, output)
    return type(output)([hook(x, output[0]), *output[1:]])  # older blocks return more than their state
