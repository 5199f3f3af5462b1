"""Lists the asv benchmarks that each build finds.

A benchmark's address is asv's name for it, and its index among the combinations of the parameters. Its
description is as in asv's benchmarks.json.
"""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from truestep.bench.gate.cases import Benchmark, Discovery, Listing, SharedSetup
from truestep.bench.gate.link import Child, Failed, Worker
from truestep.bench.gate.revisions import SIDES, Side
from truestep.bench.gate.settings import Settings
from truestep.verify.core.errors import CannotRun


def discover(
    start: Callable[[Path, Side], Worker],
    settings: Settings,
    tree: Path | None,
    checkouts: Mapping[Side, Path],
    default_timeout: float,
) -> Discovery:
    suite = settings.suite
    if not (suite / "__init__.py").is_file():
        raise CannotRun(f"There is no benchmark suite in {suite}: it has no __init__.py.")
    own = dict.fromkeys(SIDES, suite)
    if tree and suite.is_relative_to(tree):
        folders = {side: checkouts[side] / suite.relative_to(tree) for side in SIDES}
        own |= {side: x for side, x in folders.items() if _python_files(x) != _python_files(suite)}
    with contextlib.ExitStack() as stack:  # The imports run at once.
        asked = dict.fromkeys((folder, side) for side in SIDES for folder in (suite, own[side]))
        workers, children = {key: stack.enter_context(start(*key)) for key in asked}, {}
        for key, worker in workers.items():
            worker.preload([])
            worker.forks_safely(settings.import_timeout)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            children[key] = stack.enter_context(
                worker.child(settings.import_timeout, scratch, task="discover")
            )
        found = {key: _listing(child, default_timeout) for key, child in children.items()}
    return Discovery({x: found[suite, x] for x in SIDES}, {x: found[own[x], x] for x in SIDES})


def case_name(benchmark: str, values: Sequence[str]) -> str:
    """As asv spells it."""
    return f"{benchmark}({', '.join(values)})" if values else benchmark


def _python_files(root: Path) -> dict[Path, bytes]:
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*.py") if path.is_file()}


def _listing(child: Child, default_timeout: float) -> Listing:
    try:
        reply = child.reply()
    except Failed as error:
        return Listing({}, {"": str(error)})
    benchmarks = {}
    for each in reply["benchmarks"]:
        name, params, shared = each["name"], each["params"], None
        timeout = float(each.get("timeout") or default_timeout)
        if (key := each.get("setup_cache_key")) is not None:
            shared = SharedSetup(key, float(each.get("setup_cache_timeout") or timeout))
        for index, values in enumerate(itertools.product(*params)):
            address = (name, index if params else None)
            benchmark = Benchmark(address, timeout, each.get("unit"), each.get("version"), shared, each)
            benchmarks[case_name(name, values)] = benchmark
    return Listing(benchmarks, {module: f"raises {error}" for module, error in reply["broken"].items()})
