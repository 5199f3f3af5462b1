"""What is printed: a line for each check as it ends, and last a summary that fits a screen or two."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpu_check.stage import NOT_RUN, Row, Stage
from truestep.reports import text

_VERDICTS = ("pass", "fault", "untested", NOT_RUN)
_MOST_REASONS, _MOST_NAMES = 6, 3
"""For each stage and verdict. The stage's file has them all."""
_LEAST_SHARE = 0.9
"""The aim on gpt2, as a share of the device's copy bandwidth."""
_MOST_TIMES_PLAIN = 1.3
"""The aim for a format or for clipping on gpt2 in float32."""


def heading(setting: Mapping[str, Any]) -> str:
    where = setting["gpu"] or "A rehearsal on the CPU"
    return (
        f"{where}, with torch {setting['torch']}, Triton {setting['triton']} and Python {setting['python']}"
    )


def show_progress(stage: Stage, row: Row) -> None:
    reason = f": {_shortened(row.reason)}" if row.reason else ""
    print(f"{stage.seconds:4.0f} s  {row.verdict:<9}{stage.name}: {row.check.name}{reason}", flush=True)


def of(stages: Sequence[Stage], verdict: str, device: str) -> str:
    lines = [""]
    for stage in stages:
        seconds: dict[str, float] = {}
        for row in stage.rows:
            lines += _times(row, seconds, on_gpu=device != "cpu")
    for stage in stages:
        lines += _problems(stage)
    lines += ["", f"{'stage':<12}{''.join(f'{x:>10}' for x in (*_VERDICTS, 'seconds'))}  file"]
    for stage in stages:
        counts = Counter(row.verdict for row in stage.rows)
        figures = [*(counts[x] for x in _VERDICTS), round(stage.seconds)]
        lines.append(f"{stage.name:<12}{''.join(f'{x:>10}' for x in figures)}  {stage.path}")
    closing = {
        "pass": "Every check that ran passed.",
        "fault": "FAULT: at least one check failed.",
        "untested": "Not decided: something is untested.",
    }[verdict]
    if device == "cpu":
        closing += " This was a rehearsal on the CPU, which shows nothing about a GPU."
    return "\n".join([*lines, closing])


def _problems(stage: Stage) -> Iterator[str]:
    """Checks that have one reason share a line."""
    for verdict in _VERDICTS[1:]:
        names = defaultdict(list)
        for row in stage.rows:
            if row.verdict == verdict:
                names[_shortened(row.reason or "")].append(row.check.name)
        for reason, alike in list(names.items())[:_MOST_REASONS]:
            more = f" and {len(alike) - _MOST_NAMES} more" if alike[_MOST_NAMES:] else ""
            yield f"{verdict:<9}{stage.name}: {'; '.join(alike[:_MOST_NAMES])}{more} ({reason})"
        if (others := len(names) - _MOST_REASONS) > 0:
            yield f"{verdict:<9}{stage.name}: {text.counted(others, 'more reason')} in {stage.path}"


def _shortened(reason: str) -> str:
    """A traceback's cause is at its end."""
    first, *others = reason.strip().splitlines() or [""]
    return (f"{first.partition(':')[0]}: {others[-1]}" if others else first)[:300]


def _times(row: Row, seconds: dict[str, float], *, on_gpu: bool) -> Iterator[str]:
    """truestep's fused time, beside each peer's and the copy bandwidth. It joins the earlier `seconds`."""
    rows = [*row.timings.get("timings", []), *row.timings.get("part_timings", [])]
    named = {x.get("contender") or f"{x['library']} {x['backend']}": x for x in rows}
    own = next((x for name, x in named.items() if name.startswith("truestep fused")), named.get("truestep"))
    if not (own and own["seconds"]):
        return
    peers = [
        f"{name} {text.quantity(x['seconds'], 'seconds') if x['seconds'] else x['verdict']}"
        for name, x in named.items()
        if not name.startswith("truestep") and name != "torch loop"
    ]
    share = own["bytes_per_second"] / own["limit_bytes_per_second"]
    line = (
        f"{row.check.name}: {text.quantity(own['seconds'], 'seconds')} for "
        f"{own['bytes_per_second'] * own['seconds'] / 1e6:,.1f} MB, {share:.0%} of "
        f"{own['limit_bytes_per_second'] / 1e9:,.0f} GB/s"
    )
    line = "; ".join([line, *peers])
    fused = named.get("torch fused", {}).get("seconds")
    missed = {"gpt2": share < _LEAST_SHARE, "resnet50": fused and fused < own["seconds"]}
    if plain := seconds.get(", ".join(row.check.name.split(", ")[:2])):  # The same name without options.
        line += f"; {own['seconds'] / plain:.2f} times the plain step"
        missed = {"gpt2": own["dtype"] == "float32" and own["seconds"] > _MOST_TIMES_PLAIN * plain}
    seconds[row.check.name] = own["seconds"]
    yield line + ("  BELOW THE AIM" if on_gpu and missed.get(own.get("workload")) else "")
