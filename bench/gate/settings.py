"""What the gate must know of a project, whichever source its benchmarks come from."""

import contextlib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from truestep.verify.core.errors import CannotRun

DEFAULT_PERCENT = 5.0
_LABEL = " ["
Thresholds: TypeAlias = Sequence[tuple[str, float]]
"""In percent, for the cases that match. The last pattern that matches counts."""


@dataclass(frozen=True)
class Settings:
    folder: Path
    """The working directory while the gate runs."""
    suite: Path
    """The working tree's benchmark files, which both sides run or have a copy of."""
    store: Path
    """What the gate keeps between runs."""
    thresholds: Thresholds
    check: Sequence[str]
    """Arguments for the head's Python, which exits 1 if the head is wrong."""
    import_timeout: float
    preload: bool
    """Whether a worker may import the benchmarks before it forks."""

    def threshold(self, case: str) -> float:
        """As a fraction."""
        found = [percent for pattern, percent in self.thresholds if matches(pattern, case)]
        return (found or [DEFAULT_PERCENT])[-1] / 100


def thresholds(texts: Iterable[str]) -> Thresholds:
    """Reads `PCT` and `PATTERN=PCT`. One with a pattern overrides one without."""
    stated = sorted((text.rpartition("=")[::2] for text in texts), key=lambda x: bool(x[0]))
    return [(where, _percent(value)) for where, value in stated]


def labelled(case: str, label: str) -> str:
    """A case's name in one of several settings of a matrix."""
    return f"{case}{_LABEL}{label}]" if label else case


def matches(pattern: str, case: str) -> bool:
    """A pattern need not know of the label."""
    names = {case, case.rpartition(_LABEL)[0] or case} if case.endswith("]") else {case}
    try:
        return pattern in names or any(re.search(pattern, name) for name in names)
    except re.error:  # It is not a regular expression, and is matched literally.
        return pattern in case


def _percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (value := float(text.strip().removesuffix("%"))) < math.inf:
            return value
    raise CannotRun(f"The threshold {text!r} is not a percentage above 0, such as 5 or 2.5.")
