"""Times the built-in parts that are not dense optimizers.

A part's module here has `races(device, seed, quick)`, which makes them one at a time.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from truestep.bench.optim.comparison import Effort
from truestep.verify.core.devices import using_threads
from truestep.verify.core.progress import Progress, silent


def sweep(
    names: Sequence[str],
    threads: Sequence[int],
    *,
    device: str,
    effort: Effort,
    quick: bool,
    seed: int = 0,
    progress: Progress = silent,
) -> list[dict[str, Any]]:
    """The "part_timings" of a result file."""
    rows = []
    for done, name in enumerate(names):
        for race in importlib.import_module(f"truestep.bench.components.{name}").races(device, seed, quick):
            progress(f"{name}: {race.case}", done, len(names))
            for count in threads:
                with using_threads(count):
                    rows += race.run(device, effort, seed)
    return rows
