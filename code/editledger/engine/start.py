"""Load a base, and prove the fast path against stock transformers before trusting it."""

import gc

import torch

from editledger.engine import attention
from editledger.engine.core import Engine
from editledger.engine.probe import Probe
from editledger.engine.structure import obstacle, rotary_switch
from editledger.errors import LedgerError, Unfinished
from editledger.models.checkpoint import Checkpoint
from editledger.models.devices import ran_out
from editledger.models.kernels import tune_kernels
from editledger.models.loading import load_model
from editledger.models.skeleton import gist, unsupported
from editledger.models.tokens import Tokens
from editledger.record.files import Json


def start_engine(checkpoint: Checkpoint, dtype: str, device: str | None = None) -> Engine:
    """The token tree with tuned kernels if it agrees with stock transformers, and otherwise stock transformers."""
    try:
        # Not inference mode: weights that were packed in it could serve no backward pass.
        with torch.no_grad(), attention.chosen_kernels():
            return _start(checkpoint, dtype, device)
    except (MemoryError, RuntimeError) as error:
        if not ran_out(error):
            raise
        raise Unfinished("Memory ran out just after the base was loaded. Free some, and repeat the command.") from None


def describe(engine: Engine) -> Json:
    """For the record: where and how the base runs."""
    names = [torch.cuda.get_device_name(own) if own.type == "cuda" else own.type for own in engine.devices]
    path = f"plain batches, since {engine.plain}" if engine.plain else "token tree"
    dtype = str(engine.dtype).removeprefix("torch.")
    return {"device": " + ".join(names), "dtype": dtype, "engine": path} | engine.checkpoint.ignored_decoding


def _start(checkpoint: Checkpoint, dtype: str, device: str | None) -> Engine:
    engine, probe = _stock(checkpoint, dtype, device)
    engine.plain = obstacle(engine)
    if engine.plain:
        probe.choose_plain_ways(engine, fused=_has_fused_attention(engine))
        return engine
    tune_kernels(engine.modules[engine.architecture.blocks], engine.model.get_output_embeddings(), engine.dtype)
    engine.use_attention(attention.NAME)
    disagreement = probe.tree_disagreement(engine)
    if not disagreement:
        return engine
    del engine  # tuning has let go of the stock weights, and the fault may lie in it
    gc.collect()
    engine, probe = _stock(checkpoint, dtype, device)
    engine.plain = disagreement
    probe.choose_plain_ways(engine, fused=False)
    return engine


def _stock(checkpoint: Checkpoint, dtype: str, device: str | None) -> tuple[Engine, Probe]:
    engine = Engine(load_model(checkpoint, dtype, device), checkpoint, Tokens(checkpoint))
    try:
        probe = Probe(engine)
        reason = probe.unusable(engine)
        if not reason:
            engine.rotary_switch = rotary_switch(engine)
    except Exception as error:  # it is the model's own code that runs here
        if ran_out(error) or isinstance(error, LedgerError):
            raise
        reason = f"its forward pass fails on plain text ({gist(error)})"
    if reason:
        raise unsupported(checkpoint, reason)
    return engine, probe


def _has_fused_attention(engine: Engine) -> bool:
    return bool(getattr(engine.model, "_supports_sdpa", False))
