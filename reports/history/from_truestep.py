"""Reads what `run`, `verify`, `bench`, `converge` and `gate` write."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from truestep.reports import text
from truestep.reports.history.row import (
    Result,
    Rows,
    Run,
    Status,
    better,
    hardware,
    number,
    platform,
    seconds,
)
from truestep.reports.run import convergence

_STATUS: Mapping[str, Status] = {"pass": "ok", "fault": "failed", "untested": "skipped"}
_NAMES = (
    "{library} {optimizer} {backend}({workload}, {dtype}, threads={threads})",
    "{contender} {part}({case}, threads={threads})",
)


def recognises(data: Mapping[str, Any]) -> bool:
    return "format" in data and data.get("command") in ("run", "verify", "bench", "converge", "gate")


def read(data: Mapping[str, Any]) -> Rows:
    if data["format"] != 1:
        raise ValueError(f"it has truestep's format {data['format']!r:.20}, which needs a later release")
    if data["command"] == "gate":
        return [_gate_side(data, side) for side in ("base", "head")]
    setting = data["environment"]
    system, _, architecture = str(setting.get("system") or "").partition(" ")
    run = Run(
        "truestep",
        str(setting["cpu"]),
        hardware(None, setting["cores"], setting["gpu"]),
        f"py{setting['python']}-torch{setting['torch']}-{setting['device']}",
        "",
        seconds(setting["date"]),
        platform=platform(setting["cpu"], setting["cores"], setting["gpu"], architecture, system),
        system="; ".join(f"{x} {setting.get(x) or 'none'}" for x in ("compiler", "triton", "numpy")),
    )
    return [(run, [*_verdicts(data), *_timings(data)])]


def _verdicts(data: Mapping[str, Any]) -> Iterator[Result]:
    for subject in data.get("subjects", []):
        faults = [x["summary"] for x in subject["findings"] if x["kind"] == "fault" and not x["accepted"]]
        more = f" (and {text.counted(len(faults) - 1, 'more fault')})" if faults[1:] else ""
        verdict, note = subject["verdict"], faults[0] + more if faults else ""
        yield Result(f"verify {subject['target']}", _STATUS[verdict], verdict=verdict, note=note)
    for entry in data.get("convergence", []):
        verdict, note = entry["verdict"], entry["reason"] or ""
        yield Result(f"converge {convergence.name(entry)}", _STATUS[verdict], verdict=verdict, note=note)


def _timings(data: Mapping[str, Any]) -> Iterator[Result]:
    for row in [*data.get("timings", []), *data.get("part_timings", [])]:
        name = _NAMES["part" in row].format_map(row)
        value, low, high = (number(row[key]) for key in ("seconds", "seconds_low", "seconds_high"))
        verdict, note = row["verdict"], str(row["reason"] or "")
        yield Result(name, _STATUS[verdict], value, low, high, "seconds", verdict=verdict, note=note)


def _gate_side(data: Mapping[str, Any], side: str) -> tuple[Run, list[Result]]:
    """The verdicts go with the head."""
    machine, revision, measured = data["machine"], data[side], seconds(data["date"])
    run = Run(
        "truestep gate",
        str(machine["machine"]),
        hardware(machine.get("cpu"), machine.get("num_cpu"), machine.get("gpu")),
        str(data["environment"]),
        str(revision["commit"]),
        measured,  # And not the commit's date, which is often earlier for the head than for the base.
        str(revision["subject"]),
        platform(*map(machine.get, ("cpu", "num_cpu", "gpu", "arch", "os"))),
        str(machine.get("os") or ""),
    )
    results = []
    if side == "head" and (check := data["check"]):
        verdict = check["verdict"]
        results.append(Result("correctness check", _STATUS[verdict], measured=measured, verdict=verdict))
    for case in data["cases"]:
        own = case[side]
        figures = np.quantile(list(map(number, own["samples"])), [0.5, 0.25, 0.75]) if own else [math.nan] * 3
        status: Status = "ok" if own else "failed" if case["verdict"] == "failed" else "skipped"
        value, low, high = map(float, figures)
        unit, version = (str(case[key] or "") for key in ("unit", "version"))
        direction = better(unit, case.get("higher_is_better"))
        result = Result(
            str(case["name"]), status, value, low, high, unit, version, measured, better=direction
        )
        if side == "head":
            note = case["reason"] or f"{text.change(case['ratio'])} against {data['base']['commit'][:8]}"
            results.append(result._replace(verdict=str(case["verdict"]), note=str(note)))
        elif own:
            results.append(result)
    return run, results
