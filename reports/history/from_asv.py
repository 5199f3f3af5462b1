"""Reads asv's result files, of format versions 1 and 2."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from truestep.bench.gate.sources.asv.discovery import case_name
from truestep.reports.history.row import Result, Rows, Run, Status, better, hardware, number, platform

MOST_RESULTS = 200_000
"""In one file. A few bytes of parameters can stand for billions of combinations."""

_MACHINE_FACTS = {"machine", "os", "arch", "cpu", "num_cpu", "ram", "gpu", "version", "python"}
_UNITS = {r"(time|timeraw)_|(Time|Timeraw)[A-Z_]": "seconds", r"(peak)?mem_|(Peak)?Mem[A-Z_]": "bytes"}


def recognises(data: Mapping[str, Any]) -> bool:
    return {"commit_hash", "results"} <= data.keys()


def read(data: Mapping[str, Any], described: Mapping[str, Mapping[str, Any]]) -> Rows:
    """`described` has the benchmarks of benchmarks.json."""
    if data.get("version") not in (1, 2):
        raise ValueError(f"it has asv's format version {data.get('version')!r:.20}, and 1 and 2 are known")
    params = data.get("params") or {}
    run = Run(
        "asv",
        str(params.get("machine", "unknown")),
        hardware(params.get("cpu"), params.get("num_cpu"), params.get("gpu")),
        _environment(data),
        str(data["commit_hash"]),
        number(data.get("date")) / 1000,
        platform=platform(*map(params.get, ("cpu", "num_cpu", "gpu", "arch", "os"))),
        system=str(params.get("os") or ""),
    )
    results: list[Result] = []
    for name, given in data["results"].items():
        if data["version"] == 1:
            columns = _from_version_1(data, name, given)
        else:
            columns = dict(zip(data["result_columns"], given or (), strict=False))
        if len(results) + math.prod(map(len, columns.get("params") or ())) > MOST_RESULTS:
            raise ValueError(f"it has more than {MOST_RESULTS:,} results")
        results += _results(name, columns, described.get(name, {}))
    return [(run, results)]


def _environment(data: Mapping[str, Any]) -> str:
    """Its name, and whatever else sets it apart. The oldest files have no name."""
    params = data.get("params") or {}
    name = str(data.get("env_name") or f"py{data.get('python') or params.get('python', '')}")
    settings = {key: value for key, value in params.items() if key not in _MACHINE_FACTS}
    settings |= {**(data.get("requirements") or {}), **(data.get("env_vars") or {})}
    parts = [f"{key}{value or ''}" for key, value in sorted(settings.items())]
    plain = re.sub(r"[\W_]", "", name)
    return "-".join([name, *(part for part in parts if re.sub(r"[\W_]", "", part) not in plain)])


def _from_version_1(data: Mapping[str, Any], name: str, given: Any) -> dict[str, Any]:
    columns = dict(given) if isinstance(given, dict) else {"result": given}
    stats = _listed(columns.get("stats"))
    for key in ("q_25", "q_75"):
        columns[f"stats_{key}"] = [(each or {}).get(key) for each in stats]
    columns["version"] = (data.get("benchmark_version") or {}).get(name)
    columns["started_at"] = (data.get("started_at") or {}).get(name)
    return columns


def _results(name: str, columns: Mapping[str, Any], about: Mapping[str, Any]) -> Iterator[Result]:
    unit = str(about.get("unit") or _unit_by_name(name))
    direction = better(unit, about.get("higher_is_better"))
    combinations = list(itertools.product(*columns.get("params") or ()))
    values, lows, highs = (_listed(columns.get(key)) for key in ("result", "stats_q_25", "stats_q_75"))
    if len(values) > len(combinations):
        raise ValueError(f"{name} has {len(values)} results for {len(combinations)} cases")
    version, measured = str(columns.get("version") or ""), number(columns.get("started_at")) / 1000
    for params, value, low, high in itertools.zip_longest(combinations, values, lows, highs):
        if params is not None:
            status: Status = "failed" if value is None else "skipped" if math.isnan(number(value)) else "ok"
            case = case_name(name, list(map(str, params)))
            figures = number(value), number(low), number(high)
            yield Result(case, status, *figures, unit, version, measured, better=direction)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _unit_by_name(name: str) -> str:
    """asv tells a benchmark's kind by its name too."""
    return next((unit for start, unit in _UNITS.items() if re.match(start, name.rpartition(".")[2])), "")
