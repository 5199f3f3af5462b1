"""The timing part of `run` and `bench`."""

import itertools
from argparse import Namespace
from typing import Any

import torch

from truestep.bench.components import sweep as components
from truestep.bench.optim import contenders, shapes, sweep
from truestep.bench.suites.workloads import WORKLOADS
from truestep.impl.runtime import native
from truestep.reports import console
from truestep.verify import components as built_in
from truestep.verify.core import request
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.targets import Target


class Timing:
    """Made before the long work starts, to find what is wrong with the request."""

    def __init__(self, options: Namespace, device: str) -> None:
        self._options, self._device, self._quick = options, device, options.command == "run"
        named = {text: built_in.named_by(Target.parse(text)) for text in options.targets}
        optimizers = [text for text, part in named.items() if not part]
        dtypes, self._threads = ["float32"], [torch.get_num_threads()]
        if not self._quick:
            dtypes = options.dtype or dtypes
            self._threads = list(dict.fromkeys(options.threads or [1] * (device == "cpu") + self._threads))

        # These options are about dense optimizers. The parts have workloads of their own.
        narrowed = options.workload or options.set or options.compile or dtypes != ["float32"]
        if narrowed and named and not optimizers:
            raise CannotRun(f"--workload, --dtype, --set and --compile do not apply to {options.targets[0]}.")
        self._parts = [part for part in built_in.TARGETS if part in named.values() or not (named or narrowed)]
        self._fields, self._cases = [], []
        if optimizers or not named:
            self._fields = contenders.fields(optimizers, request.assignments(options.set))
            found = {workload: shapes.read(workload) for workload in options.workload or WORKLOADS}
            distinct = dict.fromkeys(itertools.product(found, dtypes, self._threads))
            self._cases = [sweep.Case(name, dtype, count, found[name]) for name, dtype, count in distinct]
        for case in self._cases:
            case.check_room(device)
        native.compiler()

    def run(self) -> dict[str, Any]:
        """The timing part of a result file."""
        found: dict[str, Any] = {}
        with console.progress("bench") as progress:
            effort = sweep.QUICK if self._quick else sweep.CAREFUL
            shared = {
                "device": self._device,
                "effort": effort,
                "seed": self._options.seed,
                "progress": progress,
            }
            if self._cases:
                found |= sweep.sweep(self._fields, self._cases, compiled=self._options.compile, **shared)
            if self._parts:
                found["part_timings"] = components.sweep(
                    self._parts, self._threads, quick=self._quick, **shared
                )
        return found
