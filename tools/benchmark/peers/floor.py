"""SHA256 of the base's files on every core: the least that a build which vouches for its base must do."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmark.child import Clock, Json


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(job: Json, clock: Clock) -> list[str]:
    largest_first = sorted(Path(job["model"]).glob("*.safetensors"), key=lambda path: -path.stat().st_size)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(_digest, largest_first))
