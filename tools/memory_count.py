"""Count the memory that decoding takes at Gemma 4 31B's widths, on the meta device, which holds no values.

    python tools/memory_count.py [--tokens 32768] [--arms 3] [--layers 60] [--config FOLDER]

It fails at 48 GB. NF4's weights are counted from their shapes, and one unpacked matrix is added for its products.
On the meta device attention takes torch's unfused kernel, which needs more than a card's. --fused leaves that out.
"""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import AutoConfig

from benchmark.synthetic import gemma_config
from editledger.adapters.factors import Factors
from editledger.engine import attention
from editledger.engine.core import Engine
from editledger.engine.kv_cache import KvCache
from editledger.engine.structure import obstacle
from editledger.engine.updates import Updates
from editledger.models.checkpoint import Checkpoint
from editledger.models.footprint import gigabytes, nf4_bytes, peak_bytes
from editledger.models.tokens import Tokens

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny
from devices import PeakCounter

REPLY = 1024


def hollow_engine(folder: Path, config: dict) -> Engine:
    """Its checkpoint is a sparse file with a true header, and its model lies on the meta device."""
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    settings = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = tiny.auto_class(settings).from_config(settings, dtype=torch.bfloat16).eval()
    header, end = {}, 0
    for name, values in model.named_parameters():
        header[name] = {"dtype": "BF16", "shape": values.shape, "data_offsets": [end, end + 2 * values.numel()]}
        end += 2 * values.numel()
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    tiny.tokenizer().save_pretrained(folder)
    checkpoint = Checkpoint(folder)
    engine = Engine(model, checkpoint, Tokens(checkpoint))
    with torch.no_grad():
        if reason := obstacle(engine):
            sys.exit(f"It would run as plain batches, since {reason}.")
    engine.use_attention(attention.NAME)
    return engine


def fused_attention(queries: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    return torch.empty_like(queries)


def decoding_peak(engine: Engine, arms: int, tokens: int) -> int:
    """Beside the weights: a prefill and a step, with rank 8 on every writer and the last arm wholly apart."""
    shapes = {own.path: engine.checkpoint.matrix(own.path).shape for own in engine.architecture.every_writer}
    edits = [
        {path: Factors(np.full((8, width), arm), np.ones((out, 8))) for path, (out, width) in shapes.items()}
        for arm in range(arms)
    ]
    prompts = [[5] * tokens]
    with torch.no_grad(), PeakCounter() as counter:
        cache = KvCache(engine, Updates(engine, edits, apart={arms - 1}), prompts, tokens + REPLY)
        cache.join(prompts)
        cache.step(np.full(arms, 5))
    return counter.peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"--tokens": 32768, "--arms": 3, "--layers": 60}.items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--config", type=Path, help="a folder with another model's config.json")
    parser.add_argument("--fused", action="store_true")
    options = parser.parse_args()
    if options.fused:
        torch.nn.functional.scaled_dot_product_attention = fused_attention
    config = gemma_config(options.layers, tiny=False)
    if options.config:
        config = json.loads((options.config / "config.json").read_text())
    with TemporaryDirectory() as folder:
        engine = hollow_engine(Path(folder), config)
        weights = nf4_bytes(engine.checkpoint, "bfloat16")
        working = decoding_peak(engine, options.arms, options.tokens) + 2 * engine.widest * engine.hidden_size
        estimate = peak_bytes(engine.checkpoint, "bfloat16", options.arms, options.tokens + REPLY, nf4=True)
    print(f"weights {gigabytes(weights)}, decoding {gigabytes(working)}, in all {gigabytes(weights + working)}")
    print(f"a dry run estimates {gigabytes(estimate)}")
    return 0 if weights + working < 48e9 else 1


if __name__ == "__main__":
    sys.exit(main())
