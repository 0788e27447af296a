"""`editledger build`, as a reviewer runs it. The whole process is timed."""

import os
import sys
from pathlib import Path

from benchmark.child import Clock, Json


def warm(job: Json, clock: Clock) -> Json:
    """The freeze left the base's hashes and norms in the cache."""
    from editledger.cli import main

    sys.argv = ["editledger", "-C", job["workspace"], "build", job["entry"], "--out", job["folder"], "--json"]
    try:
        main()
    except SystemExit as stop:
        if stop.code:
            raise
    out = Path(job["folder"])
    return {arm: str(out / Path(path).relative_to(job["workspace"])) for arm, path in job["arms"].items() if path}


def cold(job: Json, clock: Clock) -> Json:
    os.environ["EDITLEDGER_CACHE"] = str(Path(job["folder"], "empty-cache"))
    return warm(job, clock)
