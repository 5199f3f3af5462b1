"""The built-in parts that are not dense optimizers, and how `verify` runs their checks.

A part's module `truestep.verify.NAME.built_in` has `paths(device)` and `examine(path, device, seed, depth)`.
"""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from truestep.verify import report
from truestep.verify.core.progress import Progress, silent
from truestep.verify.core.targets import Target
from truestep.verify.optim import sweep
from truestep.verify.report import Report

TARGETS: Mapping[str, str] = {
    "embedding": "truestep.impl.embedding:TableBatchedEmbedding",
    "static": "truestep.impl.static:Program",
    "training": "truestep.impl.training:Loop",
}


def named_by(target: Target) -> str | None:
    """The part that a TARGET names, by its module or its class."""
    return next(
        (name for name, text in TARGETS.items() if str(target) in (text, text.partition(":")[0])), None
    )


def embedding_target(text: str) -> str:
    """What `--embedding` names."""
    return "truestep.verify.embedding.fbgemm:Fbgemm" if text == "fbgemm" else text


class _Task(NamedTuple):
    target: str
    what: str
    examine: Callable[[], Report]


class Sweep:
    """Its `subjects` can be read at any time, such as after Ctrl-C."""

    def __init__(
        self,
        names: Sequence[str],
        embeddings: Sequence[str],
        timeout: float,
        device: str,
        seed: int,
        depth: str,
    ) -> None:
        self._tasks = [
            _Task(
                text,
                text,
                functools.partial(_module("embedding").examine_target, text, timeout, device, seed, depth),
            )
            for text in dict.fromkeys(map(embedding_target, embeddings))
        ]
        for name in names:
            for path in _module(name).paths(device):
                examine = functools.partial(_module(name).examine, path, device, seed, depth)
                self._tasks.append(_Task(TARGETS[name], f"{name}, {path}", examine))
        self._reports: list[Report] = []

    def run(self, jobs: int, progress: Progress = silent) -> None:
        calls = {task.what: task.examine for task in self._tasks}
        sweep.in_workers(list(calls.items()), self._reports, min(jobs, len(calls)), progress)

    @property
    def subjects(self) -> list[Report]:
        found, targets = [], [task.target for task in self._tasks]
        for target in dict.fromkeys(targets):
            own = [x for of, x in zip(targets, self._reports, strict=False) if of == target]
            found.append(report.merged(target, own, targets.count(target)))
        return found


def _module(name: str) -> Any:
    return importlib.import_module(f"truestep.verify.{name}.built_in")
