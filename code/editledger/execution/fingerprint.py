"""A base's scores of a fixed text, taken locally, by which a server's base and precision can be known."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import numpy as np

from editledger.errors import LedgerError
from editledger.execution.liveness import PROBE
from editledger.models import facts
from editledger.models.architectures import HEAD, is_experts
from editledger.models.checkpoint import Checkpoint
from editledger.models.footprint import weight_bytes
from editledger.models.tokens import Ids

if TYPE_CHECKING:
    from torch import Tensor

    from editledger.engine.core import Engine

_ROUNDING = 2**-8
"""bfloat16's relative step. A server may compute in it whatever the entry's dtype."""
_MARGIN = 3
_SMALL = 2_000_000_000
"""A base of up to so many bytes is loaded just for its fingerprint."""


@dataclass(frozen=True)
class Fingerprint:
    """What the unedited base gives for a text, and how far honest rounding can move that."""

    tokens: Ids
    log_probs: list[float]
    """Of each token after the first."""
    rounding: float
    """The mean change, in nats, when every matrix's output is shaken by bfloat16's step."""

    @property
    def allowed(self) -> float:
        return _MARGIN * self.rounding

    def gap(self, served: list[float]) -> float:
        return float(np.abs(np.subtract(served, self.log_probs)).mean())


def keep_fingerprint(engine: "Engine", dtype: str) -> Fingerprint:
    """Taken once for each base and dtype, and cached."""
    file = facts.place("fingerprints", [engine.checkpoint.digest, dtype])
    return Fingerprint(**facts.remembered(file, lambda: asdict(engine.within_memory(lambda: _take(engine)))))


def fingerprint_of(checkpoint: Checkpoint, dtype: str) -> Fingerprint | None:
    """None if the base is large and has never been loaded on this machine, or cannot be."""
    held = facts.recall(facts.place("fingerprints", [checkpoint.digest, dtype]))
    if held:
        return Fingerprint(**held)
    if weight_bytes(checkpoint, dtype) > _SMALL:
        return None
    from editledger.engine.start import start_engine

    try:
        return keep_fingerprint(start_engine(checkpoint, dtype, "cpu"), dtype)
    except LedgerError:
        return None


def _take(engine: "Engine") -> Fingerprint:
    import torch

    from editledger.engine.score import log_probs
    from editledger.engine.updates import Updates

    tokens = (engine.tokens.bos + engine.tokens.encode([PROBE])[0])[: engine.context]
    chance = torch.Generator().manual_seed(0)

    def shake(_: "Tensor", y: "Tensor") -> "Tensor":
        noise = torch.randn(y.shape, generator=chance, device="cpu").to(y.device)
        return (y.float() * (1 + _ROUNDING * noise)).to(y.dtype)

    unedited = Updates(engine, [{}])
    [[exact]] = log_probs(engine, unedited, [(tokens, 1)])
    running = engine.modules.keys() - engine.bypassed
    matrices = [path for path in engine.checkpoint.block_weights if path in running and not is_experts(path)]
    with engine.hooked((path, shake) for path in [*matrices, HEAD]):
        [[shaken]] = log_probs(engine, unedited, [(tokens, 1)])
    return Fingerprint(tokens, exact.tolist(), float(np.abs(shaken - exact).mean()))
