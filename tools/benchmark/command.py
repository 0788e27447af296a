"""Parse the options, run each row's sides, and print the table."""

import argparse
import json
import math
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmark import report
from benchmark.cases import Case, Options, Side, Unmeasured
from benchmark.child import Json
from benchmark.launch import Failed, best_of
from editledger.errors import LedgerError
from editledger.record.files import cache_folder

ROWS = ("generation", "choice", "assay", "patching", "pretest", "fit", "facts", "search", "build", "gpu")


def _parse() -> tuple[list[str], bool, Options]:
    parser = argparse.ArgumentParser(
        "python tools/benchmark",
        description="Time editledger beside its peers, and check that the results agree.",
        epilog="Exit status: 1 if results disagree or a side fails, 2 for bad input. A missed target is only shown.",
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; all if none is named")
    add("--model", help="a hub name or a folder, in place of SmolLM2 and GPT-2; pretest and fit need a chat template")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="build and gpu are always bfloat16 NF4")
    add("--nf4", action="store_true", help="quantise the base, for both sides")
    add("--scale", type=float, default=1, metavar="X", help="times the tasks, items, transcripts, facts or trials")
    add("--long", action="store_true", help="put 300 words of its own before each prompt; lower --scale with it")
    add("--shared", action="store_true", help="as --long, but the same 300 words before every prompt")
    add("--blimp", type=Path, metavar="PATH", help="a BLiMP paradigm for the choice row, in place of the clause tasks")
    add("--counterfact", type=Path, metavar="PATH", help="facts for the facts row, in place of the invented ones")
    add("--easyedit", type=Path, metavar="DIR", help="a checkout of EasyEdit, which the facts row needs")
    add("--layers", type=int, metavar="N", help="of the synthetic Gemma: 12 for build and 60 for gpu if left out")
    add("--tiny", action="store_true", help="a narrow synthetic Gemma, to try build and gpu; gpu may then use the CPU")
    add("--batch", type=int, action="append", metavar="N", help="sequences in a peer's batch; repeat to try several")
    add("--repeats", type=int, default=1, metavar="N", help="keep the best of so many processes")
    add("--only", choices=["ours"], help="run no peer, and so no check")
    add("--against", action="append", metavar="TEXT", help="run only the peers whose name holds this; repeat for more")
    add("--stock", action="store_true", help="leave the peers torch's own matrix kernels and glibc's own allocator")
    add("--arms", type=int, default=6, metavar="N", help="of the generation row, from 4 to 35; default: %(default)s")
    add("--floor", action="store_true", help="also show what a row's matrix products take at this CPU's best rate")
    add("--peers", type=Path, default=os.environ.get("EDITLEDGER_PEERS") or None, metavar="PATH",
        help="the peers' environment or its Python; else EDITLEDGER_PEERS, else .venv-peers is made")  # fmt: skip
    add("--cache", type=Path, default=cache_folder() / "benchmark", metavar="DIR",
        help="keeps synthetic checkpoints (6 GB at 12 layers, 19 GB at 60); default: %(default)s")  # fmt: skip
    add("--json", action="store_true", help="print one JSON value in place of the table")
    given = vars(parser.parse_intermixed_args())
    given["long"] |= given["shared"]
    rows, as_json, options = given.pop("rows") or ROWS, given.pop("json"), Options(**given)
    if unknown := [row for row in rows if row not in ROWS]:
        parser.error(f"There is no row {unknown[0]!r}. Choose from {', '.join(ROWS)}.")
    counts = [
        options.scale,
        options.repeats,
        *(options.batch or ()),
        *([] if options.layers is None else [options.layers]),
    ]
    if not all(0 < count < math.inf for count in counts):
        parser.error("--scale, --repeats, --batch and --layers must be above 0.")
    if not 4 <= options.arms <= 35:
        parser.error("--arms must lie between 4 and 35.")
    for path in (options.peers, options.blimp, options.counterfact, options.easyedit):
        if path and not path.exists():
            parser.error(f"{path} does not exist.")
    return list(dict.fromkeys(rows)), as_json, options


def _measure(case: Case, options: Options, scratch: Path) -> Json:
    def run(side: Side) -> tuple[Json, Any]:
        print(f"{case.title}: {side.name}", end="", file=sys.stderr, flush=True)
        timing, result = best_of(side, case.job, options, scratch)
        print(f", {timing.seconds:.3f} s", file=sys.stderr)
        return {"name": side.name, **asdict(timing)}, result

    ours, our_result = run(case.ours)
    floor = Side("Its products, at the best rate here", "ours.floor:products", {"counted": case.ours.target})
    beside, peers = [run(side)[0] for side in [*case.beside, *[floor] * (options.floor and case.has_products)]], []
    chosen = [side for side in case.peers if any(text in side.name for text in options.against or [""])]
    for side in () if options.only else chosen:
        peer, result = run(side)
        checks = [asdict(check) | {"passed": check.passed} for check in case.compare(our_result, result)]
        peers.append(peer | {"ratio": peer["seconds"] / ours["seconds"], "target": side.own_target, "checks": checks})
    return {
        "title": case.title,
        "ratio": min((peer["ratio"] for peer in peers), default=None),
        "target": case.target,
        "memory_target": case.memory_target,
        "agree": all(check["passed"] for peer in peers for check in peer["checks"]) if peers else None,
        "ours": ours,
        "beside": beside,
        "peers": peers,
    }


def main() -> int:
    names, as_json, options = _parse()
    from benchmark import editing, rows  # they load torch, which --help does not need

    options.cache.mkdir(parents=True, exist_ok=True)
    measured: list[Json] = []
    status = 0
    for name in names:
        with tempfile.TemporaryDirectory(dir=options.cache) as folder:
            scratch = Path(folder).resolve()
            try:
                for case in (vars(editing) | vars(rows))[name](options, scratch):
                    measured.append({"row": name} | _measure(case, options, scratch))
            except (Unmeasured, Failed, LedgerError) as error:  # the other rows' figures are still worth having
                measured.append({"row": name, "title": name, "unmeasured": str(error).splitlines()[0].rstrip(":")})
                if not isinstance(error, Unmeasured):
                    print(f"\n{name}: {error}", file=sys.stderr)
                    status = max(status, getattr(error, "exit_status", 1))
    found = {"command": ["python", "tools/benchmark", *sys.argv[1:]], "hardware": report.hardware(), "rows": measured}
    print(json.dumps(found, indent=1) if as_json else report.markdown(found))
    return max(status, int(any(row.get("agree") is False for row in measured)))
