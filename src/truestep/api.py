"""The public functions. Each imports what it needs only when it is called."""

import functools
import inspect
import os
import sys
import sysconfig
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from truestep.verify.core.errors import CannotRun
from truestep.verify.core.results import Result

if TYPE_CHECKING:
    import pandas as pd

TargetLike: TypeAlias = str | Callable[..., Any]


def check(
    target: TargetLike,
    *,
    fixed: Mapping[str, Any] | None = None,
    factory: TargetLike | None = None,
    against: TargetLike | None = None,
    spec: str | None = None,
    baseline: str | os.PathLike[str] | None = None,
    require_coverage: float = 0.0,
    seed: int = 0,
    thorough: bool = False,
    device: str = "cpu",
    jobs: int = 1,
) -> list[Result]:
    """Verify an optimizer, or each one in a module, as `truestep verify` does. `fixed` is its `--set`.

    This runs the target's code, in worker processes. Raises CannotRun if the request is at fault.
    """
    from truestep.verify import verification
    from truestep.verify.core import request
    from truestep.verify.core.baseline import Baseline

    results = verification.verify(
        request.make(
            [_text(target)],
            fixed=fixed,
            factory=_text(factory) if factory else None,
            against=_text(against) if against else None,
            spec=spec,
            baseline=Baseline.read(Path(baseline)) if baseline else None,
            require_coverage=require_coverage,
            seed=seed,
            thorough=thorough,
            device=device,
            jobs=jobs,
        )
    )
    if results.interrupted:
        raise KeyboardInterrupt
    return results.subjects


def reproduce(
    target: TargetLike,
    property: str,
    example: Any,
    *,
    backend: str | None = None,
    device: str = "cpu",
    isolated: bool = False,
) -> int:
    """Check one property on one example. Returns 1 if it fails, and otherwise 0.

    Reproducers call this. `target` names something built in, or is "fbgemm" or a class of embeddings.
    With `isolated` it runs in a child process, so that a crash or a hang gives 1 too.
    """
    from truestep.verify import report, verification

    attempt = functools.partial(verification.reproduce, target, property, example, backend, device)
    return report.in_a_child(attempt) if isolated else attempt()


def read_results(*paths: str | os.PathLike[str]) -> "pd.DataFrame":
    """Result files of asv, pytest-benchmark and truestep, or folders of them, with a row for each result.

    A file that cannot be read gives a warning and is left out. Raises CannotRun if a path does not exist.
    """
    from truestep.reports.history import table

    reading = table.read(list(map(Path, paths)))
    for file, why in reading.skipped:
        warnings.warn(f"Skipped {file}: {why}", stacklevel=2)
    return reading.table


def _text(target: TargetLike) -> str:
    """A class or function as a TARGET, by which another process can import it."""
    if isinstance(target, str):
        return target
    name = getattr(target, "__qualname__", "")
    for package in ("optim", "embedding", "static", "training"):
        if getattr(sys.modules.get(f"truestep.impl.{package}"), name, None) is target:
            return f"truestep.impl.{package}:{name}"  # The name under which it has further checks.
    try:
        file = Path(inspect.getfile(target))
    except (TypeError, OSError):
        file = Path()
    if not (name.isidentifier() and file.is_file()):
        raise CannotRun(f"A worker process must import {target!r}. Define it at the top level of a file.")
    installed = any(file.is_relative_to(sysconfig.get_path(place)) for place in ("purelib", "platlib"))
    return f"{target.__module__ if installed else file}:{name}"
