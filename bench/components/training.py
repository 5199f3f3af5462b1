"""What tracking and logging cost, beside Lightning's loop."""

import contextlib
import csv
import functools
import importlib.util
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from truestep.bench.components.timings import comparison
from truestep.bench.measure.harness import Checked, Comparison
from truestep.bench.suites import logged
from truestep.verify.core.errors import Violation, blaming

STEPS = 2000
"""Enough for a loop's set-up to be a few hundredths of its time."""
Way = Callable[[int, Path], None]


def comparisons(device: str, seed: int, brief: bool) -> Iterator[Comparison]:
    ways: dict[str, Way] = {"truestep loop": logged.in_the_loop, "truestep by hand": logged.by_hand}
    if not brief and importlib.util.find_spec("lightning"):
        ways["lightning"] = logged.under_lightning
    checks = {name: functools.partial(_checked, way) for name, way in ways.items()}
    yield comparison("training", f"{STEPS:,} steps", checks)


def _checked(way: Way) -> Checked:
    with blaming("logging"):
        rows = _rows(way)
    found = [(int(row["step"]), float(row["mean_step"] or row["mean_epoch"])) for row in rows]
    if found != [(step, logged.LOSS.item()) for step in (*range(49, STEPS, 50), STEPS - 1)]:
        raise Violation("metrics.csv does not have the value of every 50th step and of the epoch")
    return Checked(functools.partial(_rows, way))


def _rows(way: Way) -> list[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder, _quietly():
        way(STEPS, Path(folder))
        return list(csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines()))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
