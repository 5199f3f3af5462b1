"""The gate's measurements in asv's own format."""

import contextlib
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from asv import util
from asv.benchmarks import Benchmarks
from asv.machine import Machine, MachineCollection
from asv.results import Results
from asv.runner import BenchmarkResult

from truestep.bench import hardware
from truestep.bench.gate.builds import Build, Side
from truestep.bench.gate.cases import Case
from truestep.bench.gate.link import Skipped


def machine() -> dict[str, str]:
    """What `asv machine` has stored, or else what it would propose."""
    facts = Machine.get_defaults()
    with contextlib.suppress(util.UserError):
        facts = MachineCollection.load(Machine.get_unique_machine_name())
    return {**facts, "gpu": hardware.gpu_name()}


def files(builds: Mapping[Side, Build], cases: Sequence[Case]) -> Iterator[tuple[Path, str, bool]]:
    """Each file's path in a results folder, its text, and whether it belongs in a project's history."""
    facts = machine()
    # Where the sides differ, the head's description counts.
    known = {x.benchmark["name"]: x.benchmark for case in cases for x in case.entries.values()}
    with tempfile.TemporaryDirectory() as scratch:
        util.write_json(f"{scratch}/benchmarks.json", known, Benchmarks.api_version)
        util.write_json(f"{scratch}/{facts['machine']}/machine.json", dict(facts), Machine.api_version)
        for build in builds.values():
            _results(build, cases, facts).save(scratch)
        snapshots = {x.revision.commit[:8] for x in builds.values() if x.revision.uncommitted}
        for path in sorted(Path(scratch).rglob("*.json")):
            yield path.relative_to(scratch), path.read_text(encoding="utf-8"), path.name[:8] not in snapshots


def _results(build: Build, cases: Sequence[Case], facts: Mapping[str, str]) -> Any:
    env, revision, side = build.env, build.revision, build.side
    params = {**facts, "python": env.python, **env.requirements}
    results = Results(
        params, env.requirements, revision.commit, revision.date, env.python, env.name, env.env_vars
    )
    rows: dict[str, tuple[Any, Any]] = {}
    for case in (case for case in cases if side in case.entries):
        benchmark, at = case.entries[side].benchmark, case.entries[side].index or 0
        if benchmark["name"] not in rows:
            size = math.prod(map(len, benchmark["params"]))  # What was not measured reads as skipped.
            empty = BenchmarkResult([math.nan] * size, [None] * size, [None] * size, 0, "", None)
            rows[benchmark["name"]] = (benchmark, empty)
        row, values = rows[benchmark["name"]][1], [pair[side].value for pair in case.pairs]
        if side in case.failures and not isinstance(case.failures[side], Skipped):
            row.result[at] = None
        elif values and all(map(math.isfinite, values)):
            row.result[at], row.samples[at], row.number[at] = values[0], values, 1  # asv takes the median.
    for benchmark, row in rows.values():
        results.add_result(benchmark, row, record_samples=True)
    return results
