"""Reads pytest-benchmark's JSON."""

import math
from collections.abc import Mapping
from typing import Any

from truestep.reports.history.row import Result, Rows, Run, hardware, number, platform, seconds


def recognises(data: Mapping[str, Any]) -> bool:
    return {"machine_info", "benchmarks"} <= data.keys()


def read(data: Mapping[str, Any]) -> Rows:
    machine, commit = data["machine_info"] or {}, data.get("commit_info") or {}
    cpu, measured = machine.get("cpu") or {}, seconds(data.get("datetime"))
    identity = str(commit.get("id") or "")
    processor = cpu.get("brand_raw") or cpu.get("brand")
    run = Run(
        "pytest-benchmark",
        str(machine.get("node") or "unknown"),
        hardware(processor, cpu.get("count"), None),
        " ".join(str(machine[x]) for x in ("python_implementation", "python_version") if machine.get(x)),
        "" if identity in ("unversioned", "unknown") else identity,
        measured if math.isnan(date := seconds(commit.get("time"))) else date,
        platform=platform(processor, cpu.get("count"), None, machine.get("machine"), machine.get("system")),
        system=" ".join(str(machine[x]) for x in ("system", "release") if machine.get(x)),
    )
    note = "with uncommitted changes" if commit.get("dirty") else ""
    results = []
    for each in data["benchmarks"]:
        stats = each.get("stats") or {}
        value, low, high = (number(stats.get(key)) for key in ("median", "q1", "q3"))
        name = str(each.get("fullname") or each["name"])
        result = Result(name, "ok", value, low, high, "seconds", measured=measured, note=note)
        results.append(result._replace(status="failed") if math.isnan(value) else result)
    return [(run, results)]
