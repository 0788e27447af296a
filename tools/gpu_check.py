"""One command for the owner of a GPU: agreement with stock transformers, hashes and speed.

    python tools/gpu_check.py [--device cuda:0,cuda:1] [--model NAME_OR_FOLDER] [--dtype bfloat16]

The references run on the CPU. Only the timing needs a real model, which is fetched if it is not here.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers

from editledger.engine.start import describe, start_engine
from editledger.execution.local import Local
from editledger.models.checkpoint import Checkpoint
from editledger.models.locate import locate
from editledger.models.nf4 import converted
from editledger.models.tokens import Request
from editledger.schema.base import Base

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import agreement
import every_family
import tiny
from lab import Lab

NATS = {"float32": 1e-3, "bfloat16": 0.3}
"""A card's float32 kernels sum in other orders than the reference's, and bfloat16 is compared with float32."""
OTHERS = "gpt_neox", "mixtral", "qwen3_next"
Result = tuple[bool, str]


def agrees(make: Callable[[Path], Checkpoint], dtype: str, tree: bool, device: str, folder: Path) -> Result:
    engine = start_engine(make(folder / "base"), dtype, device)
    gaps = list(agreement.stage_gaps(engine, folder / "edit"))
    if dtype == "float32":
        gaps.append(agreement.assay_gap(engine))
    passed = max(gaps) <= NATS[dtype] and tree == (engine.plain is None)
    return passed, f"within {max(gaps):.1e} nats, as {describe(engine)['engine']}"


def rebuilds(device: str, folder: Path) -> Result:
    """An NF4 entry that was fitted and run on the card must rebuild to its hashes from the stored bytes alone."""
    lab = Lab(folder / "lab", tiny.save(folder / "base", "gemma4"))
    lab.freeze(lab.edit("x", base={"quantize": "nf4"}, pretest={}), device=device)
    [view] = lab.run("x", device=device)
    checkpoint = converted(Checkpoint(folder / "base"))
    engine = start_engine(checkpoint, "float32", device)
    unchanged = all(
        engine.modules[path].weight.data.cpu().numpy().tobytes() == checkpoint.matrix(path).weight.read().tobytes()
        for path in checkpoint.block_weights
    )
    lab.build("x")
    return lab.verify().ok and unchanged, f"verdict {view.verdict}; loaded NF4 bytes equal the stored ones: {unchanged}"


def outpaces(model: str, dtype: str, device: str, _folder: Path) -> Result:
    """Four arms on 32 prompts, against stock `generate` on the same prompts once for each arm, with no adapter."""
    checkpoint = locate(Base(model=model, dtype=dtype), Path.cwd())
    engine = start_engine(checkpoint, dtype, device)
    prompts = np.random.default_rng(0).integers(100, 400, (32, 64))
    edit = agreement.random_edit(checkpoint, ("attn", "mlp"), 1e-3)
    arms = {"reference": {}, "edit": edit, "control1": edit, "control2": edit}
    local, first = Local(engine, {}, arms), engine.device
    engine.tokens.stops = frozenset()
    ours = seconds(partial(local.generate, list(arms), [Request(row, 32) for row in prompts.tolist()], 0))
    del local, engine
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=dtype, device_map="auto" if "," in device else first
    )
    batch = torch.as_tensor(prompts, device=stock.device)
    options = {"attention_mask": torch.ones_like(batch), "min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False}
    theirs = len(arms) * seconds(lambda: stock.generate(batch, **options).tolist())
    return ours < theirs, f"{ours:.2f} s against {theirs:.2f} s"


def seconds(work: Callable[[], object]) -> float:
    work()
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def checks(options: argparse.Namespace) -> Iterator[tuple[str, Callable[[str, Path], Result]]]:
    def saved(save: Callable[[Path, str], Path], family: str, folder: Path) -> Checkpoint:
        return Checkpoint(save(folder, family))

    for dtype in NATS:
        for family in tiny.FAMILIES:
            yield f"{family} in {dtype}", partial(agrees, partial(saved, tiny.save, family), dtype, True)
        yield f"NF4 in {dtype}", partial(agrees, lambda at: converted(saved(tiny.save, "llama", at)), dtype, True)
    for family in OTHERS:
        yield family, partial(agrees, partial(saved, every_family.save, family), "float32", family != "qwen3_next")
    yield "hashes", rebuilds
    yield "speed", partial(outpaces, options.model, options.dtype)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", help="of the timing")
    options = parser.parse_args()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA card here. Name another device with --device.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, on {options.device}")
    failures = 0
    for name, check in checks(options):
        with TemporaryDirectory() as folder:
            try:
                passed, figures = check(options.device, Path(folder))
            except Exception:
                passed, figures = False, traceback.format_exc()
        print(f"{'ok    ' if passed else 'FAILED'} {name}: {figures}", flush=True)
        failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
