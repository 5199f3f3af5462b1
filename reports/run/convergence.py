"""What `converge` found, as a table, notes and curves."""

import math
from collections.abc import Sequence
from typing import Any

from truestep.reports import text
from truestep.reports.run import tables
from truestep.reports.run.tables import Row

_SECTIONS = ("data", "forward", "backward", "optimizer", "other", "evaluate")
_VERDICTS = {"pass": "agrees", "fault": "diverges", "untested": "unchecked"}
_LEAST_GAP = 1e-7
"""Below a rounding of the loss. A smaller difference is drawn there."""


def summary(entry: Row) -> str:
    if entry["reason"]:
        return f"{entry['reason']}."
    limits = [x for x in entry["allowed"] if x is not None]
    found = f"Its loss differs from that of {entry['reference']} by no more than rounding explains"
    found += f" ({max(limits):.2g} at most)."
    if len(limits) < entry["steps"]:
        found += f" Only {len(limits)} steps were judged, after which rounding alone moves the loss too far."
    for control in filter(is_control, entry["runs"]):
        found += f" The control, {control['contender']}, diverges at step {control['parts_at']}."
    return found


def is_control(run: Row) -> bool:
    """Whether it is meant to diverge. Files of release 0.1 have no such run."""
    return bool(run.get("control"))


def name(entry: Row) -> str:
    return f"{entry['target']} with {entry['formats']}" if entry.get("formats") else str(entry["target"])


def table(entry: Row) -> tables.Table:
    options = ", ".join(f"{key}={value}" for key, value in entry["options"].items())
    threads = text.counted(entry["threads"], "thread")
    title = f"{entry['target']}({options}), {entry['steps']} steps on {threads}"
    return tables.table(title, (_shown(run, entry) for run in entry["runs"]))


def notes(entry: Row) -> list[str]:
    lines = [f"{x['contender']}: {x['reason']}." for x in entry["runs"] if x["reason"] and not is_control(x)]
    return [summary(entry), *(line for line in lines if line.partition(": ")[2] not in summary(entry))]


def charts(entry: Row) -> list[dict[str, Any]]:
    """Points are in a unit square, with y downward."""
    runs = entry["runs"]
    if not runs:
        return []
    losses = [x for x in runs[0]["losses"] if x is not None] or [0.0]
    low, high = math.floor(min(losses)), math.floor(max(losses)) + 1
    gaps = [_decades(run["gaps"]) for run in runs]
    least, most = math.log10(_LEAST_GAP), 1
    return [
        {
            "title": "Training loss",
            "ends": (high, low),
            "lines": [_line(run["losses"], entry["steps"], low, high) for run in runs],
        },
        {
            "title": f"Difference from {entry['reference']} (log scale)",
            "ends": (f"{10**most:g}", f"{_LEAST_GAP:g}"),
            "lines": [_line(gap, entry["steps"], least, most) for gap in gaps],
            "limit": _line(_decades(entry["allowed"]), entry["steps"], least, most),
        },
    ]


def _shown(run: Row, entry: Row) -> dict[str, str]:
    held_out, judged = run["held_out_losses"], zip(run["gaps"], entry["allowed"], strict=False)
    gaps = [gap for gap, allowed in judged if gap is None or allowed is not None]
    row = {
        "contender": run["contender"],
        "loss curve": "reference" if run["contender"] == entry["reference"] else _VERDICTS[run["verdict"]],
        "held-out loss": " to ".join(
            "not finite" if x is None else f"{x:.3f}" for x in (held_out[0], held_out[-1])
        ),
        "largest difference": "not finite" if None in gaps else f"{max(gaps, default=0):.1e}",
    }
    if is_control(run):
        row["loss curve"] = f"control: {row['loss curve']}"
    if seconds := run["seconds"]:
        total = sum(seconds.values())
        row |= {"step": text.quantity(total, "seconds"), "speed-up": f"{run['speedup']:.2f}×"}
        row |= {key: f"{seconds[key] / total:.0%}" for key in _SECTIONS}
    return row


def _decades(values: Sequence[float | None]) -> list[float | None]:
    return [None if x is None else math.log10(max(x, _LEAST_GAP)) for x in values]


def _line(values: Sequence[float | None], steps: int, low: float, high: float) -> str:
    """What is not finite, or beyond the scale, lies on its edge."""
    heights = (0 if x is None else min(max((high - x) / (high - low), 0), 1) for x in values)
    return " ".join(f"{step / (steps - 1):.3f},{y:.3f}" for step, y in enumerate(heights))
