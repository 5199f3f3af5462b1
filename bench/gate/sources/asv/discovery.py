"""Lists the asv benchmarks that each build finds.

A benchmark's address is asv's name for it, its index among the combinations of the parameters, and what
`calls.py` finds it by. Its description is as in asv's benchmarks.json.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truestep.bench.gate import listing
from truestep.bench.gate.builds import Environment, shortened
from truestep.bench.gate.cases import Benchmark, Discovery, Listing, SharedSetup
from truestep.bench.gate.link import Failed
from truestep.bench.gate.revisions import Side
from truestep.bench.gate.settings import Settings
from truestep.bench.gate.sources import parameters
from truestep.bench.gate.sources.asv import outline
from truestep.verify.core.progress import Progress


def discover(
    environment: Environment,
    settings: Settings,
    patterns: Sequence[str],
    default_timeout: float,
    progress: Progress,
) -> Discovery:
    suite, builds = settings.suite, environment.builds
    own: dict[Side, Path | None] = dict.fromkeys(builds)
    for side, build in builds.items():
        if build.work_tree and suite.is_relative_to(build.work_tree):
            copy = build.checkout / suite.relative_to(build.work_tree)
            own[side] = copy if _python_files(copy) != _python_files(suite) else None
    # The head's come first, and give the names.
    keys = list(
        dict.fromkeys((folder, side) for side in sorted(builds)[::-1] for folder in (None, own[side]))
    )
    left_out = outline.left_out({folder or suite for folder, _ in keys}, patterns)
    present = [(folder, side) for folder, side in keys if outline.python_files(folder or suite)]
    searches = [listing.Search(builds[side], side, left_out, folder) for folder, side in present]
    replies = listing.run(searches, settings.import_timeout, progress)
    names: dict[str, Any] = {}
    found = dict.fromkeys(keys, Listing({}))
    for (folder, side), reply in zip(present, replies, strict=True):
        found[folder, side] = _listing(reply, side, folder, default_timeout, names)
    notes = []
    if left_out:
        count = f"{len(left_out)} benchmark module{'s' * (len(left_out) > 1)}"
        notes.append(f"Not imported: {count} whose source has nothing that --bench matches.")
    return Discovery({x: found[None, x] for x in builds}, {x: found[own[x], x] for x in builds}, notes)


def case_name(benchmark: str, values: Sequence[str]) -> str:
    """As asv spells it."""
    return f"{benchmark}({', '.join(values)})" if values else benchmark


def _python_files(root: Path) -> dict[Path, bytes]:
    return {path.relative_to(root): path.read_bytes() for path in outline.python_files(root)}


def _listing(
    reply: Any, side: Side, suite: Path | None, default_timeout: float, names: dict[str, Any]
) -> Listing:
    """`names` has the parameters of each benchmark as they were first listed."""
    if isinstance(reply, Failed):
        return Listing({}, {"": reply})
    benchmarks = {}
    for each in reply["benchmarks"]:
        record, shared = each["record"], None
        name, timeout = record["name"], float(record.get("timeout") or default_timeout)
        if (key := record.get("setup_cache_key")) is not None:
            shared = SharedSetup(key, float(record.get("setup_cache_timeout") or timeout))
        first = names.setdefault(name, each["values"])
        values = each["values"]
        if len(first) == len(values):
            values = list(map(_named_as, first, values))
        for index, chosen in enumerate(itertools.product(*values)):
            place = {"module": each["module"], "path": each["path"], "values": chosen}
            benchmarks[case_name(name, [x.get("case", x["name"]) for x in chosen])] = Benchmark(
                (name, index if values else None, place),
                timeout,
                record.get("unit"),
                record.get("version"),
                shared,
                record,
                record.get("higher_is_better"),
                suite,
            )
    errors = reply["broken"].items()
    return Listing(
        benchmarks, {x: Failed(side, f"raises {y['error']}", shortened(y["details"], 40)) for x, y in errors}
    )


def _named_as(first: list[dict[str, Any]], values: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One parameter's `values`, each with the name that it has among the `first`."""
    named, labels = [dict(x) for x in values], {x["label"] for x in first}
    for wanted in first:
        if (place := parameters.find(wanted, values)) is not None:
            label = values[place]["label"]
            if label == wanted["label"] or label not in labels:
                named[place]["case"] = wanted["name"]
    return named
