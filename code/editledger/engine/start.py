"""Load a base, and prove the fast path against stock transformers before trusting it."""

import gc
from collections.abc import Callable
from functools import partial

import torch

from editledger.adapters.whole_models import WholeModel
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
    return _started(lambda: Engine(load_model(checkpoint, dtype, device), checkpoint, Tokens(checkpoint)))


def start_beside(base: Engine, model: WholeModel) -> Engine:
    """With the base's dtype, devices and tokenizer. One whole model is held at a time."""
    tuned, devices = model.vector.tuned, ",".join(map(str, base.devices))
    rewritten = {name: partial(model.weight, name) for name in model.rewritten}
    if not base.beside or base.beside.arm != model.settings:
        base.beside = None
        gc.collect()
        base.beside = _started(lambda: Engine(load_model(tuned, _dtype(base), devices, rewritten), tuned, base.tokens))
        base.beside.arm = model.settings
    base.beside.tokens = base.tokens
    return base.beside


def _started(load: Callable[[], Engine]) -> Engine:
    """The token tree with tuned kernels if it agrees with stock transformers, and otherwise stock transformers."""
    try:
        # Not inference mode: weights that were packed in it could serve no backward pass.
        with torch.inference_mode(False), torch.no_grad(), attention.chosen_kernels():
            return _start(load)
    except (MemoryError, RuntimeError) as error:
        if not ran_out(error):
            raise
        raise Unfinished("Memory ran out just after the base was loaded. Free some, and repeat the command.") from None


def describe(engine: Engine) -> Json:
    """For the record: where and how the base runs."""
    names = [torch.cuda.get_device_name(own) if own.type == "cuda" else own.type for own in engine.devices]
    path = f"plain batches, since {engine.plain}" if engine.plain else "token tree"
    return {"device": " + ".join(names), "dtype": _dtype(engine), "engine": path} | engine.checkpoint.ignored_decoding


def _dtype(engine: Engine) -> str:
    return str(engine.dtype).removeprefix("torch.")


def _start(load: Callable[[], Engine]) -> Engine:
    engine, probe = _stock(load())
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
    engine, probe = _stock(load())
    engine.plain = disagreement
    probe.choose_plain_ways(engine, fused=False)
    return engine


def _stock(engine: Engine) -> tuple[Engine, Probe]:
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
        raise unsupported(engine.checkpoint, reason)
    return engine, probe


def _has_fused_attention(engine: Engine) -> bool:
    return bool(getattr(engine.model, "_supports_sdpa", False))
