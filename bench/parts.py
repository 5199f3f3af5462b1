"""Times the built-in parts that are not dense optimizers.

A part's module `truestep.bench.NAME` has `races(device, seed, quick)`, which makes them one at a time.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from truestep.bench.comparison import Effort
from truestep.verify.progress import Progress, silent
from truestep.verify.subject import using_threads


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
        for race in importlib.import_module(f"truestep.bench.{name}").races(device, seed, quick):
            progress(f"{name}: {race.case}", done, len(names))
            for count in threads:
                with using_threads(count):
                    rows += race.run(device, effort, seed)
    return rows
