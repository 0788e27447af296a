"""The plots of an edit's stages."""

from collections.abc import Sequence
from statistics import median

from editledger.experiments.edit.page.measures import interval_of
from editledger.experiments.edit.rules.version1 import screen_bars
from editledger.pages import evidence
from editledger.pages.blocks import Block, Figure, Table
from editledger.pages.runs import TITLES
from editledger.pages.words import bounds, fixed, number, signed
from editledger.record.files import Json
from editledger.record.view import Run, View
from editledger.schema.arms import with_role
from editledger.schema.measures import Measure
from editledger.schema.stage import Stage


def screen_plan(view: View) -> tuple[int, float, float] | None:
    """A frozen screen's number of tasks, and the gains that advance and harm."""
    if not (view.freeze and view.freeze["power"]):
        return None
    tasks = view.freeze["power"][0]["tasks"]
    return tasks, *screen_bars(Stage.model_validate(view.spec["stage"][0]), tasks)


def looks(run: Run) -> list[Block]:
    path = run.details.get("looks")
    if not path:
        return []
    rows = [
        [
            str(i),
            number(look["tasks"]),
            signed(look["gain"]),
            *(fixed(look[k], "+", 2) for k in ("z", "futility", "success")),
        ]
        for i, look in enumerate(path, 1)
    ]
    caption = f"The sequential test goes on while z lies between its bounds. It stopped at look {len(path)}."
    return [
        Figure("looks", {"path": path}, caption, Table(["look", "tasks", "gain", "z", "futility", "success"], rows))
    ]


def gains(view: View, run: Run | None) -> Figure | None:
    """The edit and its controls against the references, beside what was predicted."""
    plan = screen_plan(view)
    if not plan:
        return None
    stage = run.stage if run else "screen"
    foreseen = [p for p in view.predictions if p.measure == f"{stage}.gain" and not p.versus]
    if not (run or foreseen):
        return None
    rows: list[Json] = [{"label": "predicted", "low": p.low, "high": p.high} for p in foreseen]
    table = [["predicted", evidence.predicted(p), ""] for p in foreseen]
    parts = ["the frozen prediction"] if foreseen else []
    if run:
        measured = {"edit": run.measures["gain"]}
        measured |= {arm: run.measures[f"{arm}.gain"] for arm in with_role("control", run.arms)}
        rows += [{"label": arm, **vars(gain), "main": arm == "edit"} for arm, gain in measured.items()]
        table += [[arm, signed(gain.value), interval_of(gain, run.details)] for arm, gain in measured.items()]
        placebos = [run.measures[f"{lane['arm']}.gain"].value for lane in run.details.get("race", ())]
        if placebos:
            spread = {"low": min(placebos), "high": max(placebos)}
            rows.append({"label": "placebos", "value": median(placebos), **spread, "dots": placebos})
            table.append(["placebos, median and range", signed(median(placebos)), bounds(Measure(0, **spread))])
            parts.append("each placebo as a dot")
        parts.insert(0, "gains with 95% intervals")
    else:
        rows.append({"label": "edit", "note": "not yet measured"})
    metric = next(own["metric"] for own in view.spec["stage"] if own["name"] == stage)
    bars: Sequence[float | None] = plan[1:] if metric == "solved" else (None, None)
    if run:
        bars = run.details.get("advance"), run.details.get("harm")
    axis = "tasks gained" if metric == "solved" else f"summed gain in {metric}"
    lines = {name: at for name, at in zip(("advances", "harmful"), bars, strict=True) if at}
    if lines:
        parts.append("the rule's thresholds")
    data = {"rows": rows, "axis": f"{axis} over the references", "lines": lines}
    caption = f"{TITLES[stage]}: {', '.join(parts)}."
    return Figure("forest", data, caption, Table(["", "gain", "95% interval"], table), False)
