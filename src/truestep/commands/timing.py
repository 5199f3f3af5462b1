"""The timing stage of `run` and `bench`."""

import itertools
from argparse import Namespace
from typing import Any

import torch

from truestep.bench.components import timings as component_timings
from truestep.bench.measure import harness
from truestep.bench.optim import shapes, targets, timings
from truestep.bench.optim.workload import Workload
from truestep.bench.suites.workloads import WORKLOADS
from truestep.impl.runtime import native
from truestep.reports import console
from truestep.verify import components
from truestep.verify.core import request
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.targets import Target


class Timing:
    """Made before the long work starts, to find what is wrong with the request."""

    def __init__(self, options: Namespace, device: str) -> None:
        self._options, self._device = options, device
        self._effort = harness.BRIEF if options.command == "run" else harness.CAREFUL
        named = {text: components.named_by(Target.parse(text)) for text in options.targets}
        optimizers = [text for text, component in named.items() if not component]
        dtypes, self._threads = ["float32"], [torch.get_num_threads()]
        if not self._effort.brief:
            dtypes = options.dtype or dtypes
            usual = [1, *self._threads] if device == "cpu" else self._threads
            self._threads = list(dict.fromkeys(options.threads or usual))

        # These options are about dense optimizers. The components have workloads of their own.
        narrowed = (
            options.workload or options.set or options.factory or options.compile or dtypes != ["float32"]
        )
        if narrowed and named and not optimizers:
            raise CannotRun(
                f"--workload, --dtype, --set, --factory and --compile do not apply to {options.targets[0]}."
            )
        self._components = [x for x in components.TARGETS if x in named.values() or not (named or narrowed)]
        self._targets, self._workloads = [], []
        if optimizers or not named:
            self._targets = targets.load(
                optimizers, request.assignments(options.set), request.single_target(options.factory)
            )
            found = {name: shapes.read(name) for name in options.workload or WORKLOADS}
            distinct = dict.fromkeys(itertools.product(found, dtypes, self._threads))
            only = {"gpt2": timings.EXAMPLE} if self._effort.brief and not options.workload else {}
            self._workloads = [
                Workload(name, found[name], dtype, count, only.get(name)) for name, dtype, count in distinct
            ]
        for workload in self._workloads:
            workload.check_room(device)
        native.compiler()

    def run(self) -> dict[str, Any]:
        """The timings of a result file."""
        found: dict[str, Any] = {}
        with console.progress("bench") as progress:
            shared = (self._device, self._effort, self._options.seed, progress)
            if self._workloads:
                found |= timings.measure(
                    self._targets, self._workloads, *shared, compiled=self._options.compile
                )
            if self._components:
                found["part_timings"] = component_timings.measure(self._components, self._threads, *shared)
        return found
