"""Times the built-in components that are not dense optimizers.

A component's module here has `comparisons(device, seed, brief)`, which makes them one at a time.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from truestep.bench.measure.harness import Checked, Comparison, Contender, Effort
from truestep.bench.measure.streaming import StreamingLimit
from truestep.verify.core.devices import using_threads
from truestep.verify.core.progress import Progress


def measure(
    names: Sequence[str], threads: Sequence[int], device: str, effort: Effort, seed: int, progress: Progress
) -> list[dict[str, Any]]:
    """The "part_timings" of a result file."""
    rows = []
    for done, name in enumerate(names):
        module = importlib.import_module(f"truestep.bench.components.{name}")
        comparisons: Iterator[Comparison] = module.comparisons(device, seed, effort.brief)
        for each in comparisons:
            progress(f"{name}: {each.labels['case']}", done, len(names))
            for count in threads:
                with using_threads(count):
                    rows += each.run(device, effort, seed)
    return [row.as_json() for row in rows]


def comparison(
    component: str,
    case: str,
    checks: Mapping[str, Callable[[], Checked]],
    streaming_limit: Callable[[], StreamingLimit] | None = None,
) -> Comparison:
    """truestep's contenders are those whose names start with "truestep". The others are their peers."""
    contenders = []
    for name, check in checks.items():
        own = name.startswith("truestep")
        contenders.append(Contender(name, check, counts=own, is_peer=not own, labels={"contender": name}))
    return Comparison({"part": component, "case": case}, contenders, streaming_limit)
