"""The gate's measurements in asv's own format."""

import contextlib
import itertools
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asv import util
from asv.benchmarks import Benchmarks
from asv.machine import Machine, MachineCollection
from asv.results import Results, get_filename
from asv.runner import BenchmarkResult

from truestep.bench import hardware
from truestep.bench.gate.builds import Builds
from truestep.bench.gate.cases import Case
from truestep.bench.gate.revisions import SIDES, Side
from truestep.bench.gate.sources import Export
from truestep.bench.gate.sources.asv.environments import Ground
from truestep.verify.core.errors import CannotRun


def machine() -> dict[str, str]:
    """What `asv machine` has stored, or else what it would propose."""
    facts = Machine.get_defaults()
    with contextlib.suppress(util.UserError):
        facts = MachineCollection.load(Machine.get_unique_machine_name())
    return {**facts, "gpu": hardware.gpu_name()}


def export(
    builds: Builds,
    grounds: Sequence[Ground],
    cases: Sequence[Case],
    out: Path,
    history: Path,
    *,
    whole_suite: bool,
) -> Export:
    """All goes into `out`. The project's `history` gets the files that it lacks, and none of its own is
    replaced. Part of a suite stays out of it, or asv would take these commits for done."""
    host = builds.machine["machine"]
    runs = {
        get_filename(host, x.commit, ground.name): x
        for x in builds.revisions.sides.values()
        for ground in grounds
    }
    targets = {}
    for name in ("benchmarks.json", f"{host}/machine.json", *runs):
        targets[(out / name).resolve()] = name
        if whole_suite and not (name in runs and runs[name].uncommitted):
            targets[(history / name).resolve()] = name
    kept = [x for x, name in targets.items() if x.exists() and x == (history / name).resolve()]

    def files() -> list[tuple[Path, str]]:
        # Where the sides differ, the head's description counts.
        known = {x.description["name"]: x.description for case in cases for x in case.benchmarks.values()}
        try:
            with tempfile.TemporaryDirectory() as scratch:  # asv only serialises to files.
                util.write_json(f"{scratch}/benchmarks.json", known, Benchmarks.api_version)
                util.write_json(f"{scratch}/{host}/machine.json", dict(builds.machine), Machine.api_version)
                for side, ground in itertools.product(SIDES, grounds):
                    _results(builds, side, ground, cases).save(scratch)
                return [
                    (x, Path(scratch, name).read_text("utf-8"))
                    for x, name in targets.items()
                    if x not in kept
                ]
        except OSError as error:
            raise CannotRun(f"Cannot write the results in asv's format: {error}") from None

    notes = [f"{history} keeps its own {x.name}. This run's is in {out}." for x in kept if targets[x] in runs]
    return Export(notes, files)


def _results(builds: Builds, side: Side, ground: Ground, cases: Sequence[Case]) -> Any:
    revision = builds.revisions.sides[side]
    stated = {} if ground.tool == "existing" else dict(ground.setting.requirements)
    params, variables = {**builds.machine, "python": ground.python, **stated}, ground.setting.variables
    results = Results(params, stated, revision.commit, revision.date, ground.python, ground.name, variables)
    rows: dict[str, tuple[Any, Any]] = {}
    for case in (case for case in cases if side in case.benchmarks and case.environment == ground.name):
        own = case.benchmarks[side]
        benchmark, at = own.description, own.address[1] or 0
        if benchmark["name"] not in rows:
            size = math.prod(map(len, benchmark["params"]))  # What was not measured reads as skipped.
            empty = BenchmarkResult([math.nan] * size, [None] * size, [None] * size, 0, "", None)
            rows[benchmark["name"]] = (benchmark, empty)
        row, values = rows[benchmark["name"]][1], [pair[side].value for pair in case.pairs]
        if side in case.failed_on:
            row.result[at] = None
        elif values and all(map(math.isfinite, values)):
            row.result[at], row.samples[at], row.number[at] = values[0], values, 1  # asv takes the median.
    for benchmark, row in rows.values():
        results.add_result(benchmark, row, record_samples=True)
    return results
