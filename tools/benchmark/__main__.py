"""python tools/benchmark [ROW...] [options]"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # so that this folder is imported as a package
    from benchmark.command import main

    sys.exit(main())
