"""Pre-test every position of a long transcript over a 262,144-token vocabulary, and report the peak memory.

python tools/pretest_memory.py [--tokens 16000]
"""

import argparse
import json
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny
from editledger.adapters.factors import Factors
from editledger.engine.start import start_engine
from editledger.experiments.edit.pretest.observe import observe
from editledger.models.checkpoint import Checkpoint
from editledger.models.positions import split_of
from editledger.models.tokens import Call
from editledger.schema.protocol import Protocol

VOCABULARY = 262_144
MOST_GROWTH_GB = 0.8


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16_000)
    length, chance = parser.parse_args().tokens, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        saved = tiny.save(Path(folder), "gemma3_text", layers=2, vocab_size=VOCABULARY, hidden_size=16)
        engine = start_engine(Checkpoint(saved), "float32", "cpu")
        edit = {"model.layers.1.mlp.down_proj": Factors(chance.normal(size=(1, 128)), chance.normal(size=(16, 1)))}
        task = next(task for task in map(str, range(99)) if split_of(task) == "check")
        call, before = Call(task, chance.integers(5, VOCABULARY, length).tolist(), 1), peak_gb()
        points = len(observe(engine, {"reference": {}, "edit": edit}, Protocol(), [call])["arms"]["edit"]["kl"])
    figures = {"logits_gb": points * VOCABULARY * 4 / 1e9, "peak_gb": peak_gb(), "growth_gb": peak_gb() - before}
    print(json.dumps({"points": points} | {name: round(value, 2) for name, value in figures.items()}))
    sys.exit(figures["growth_gb"] > MOST_GROWTH_GB)
