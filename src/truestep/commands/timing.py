"""The timing stage of `run` and `bench`."""

import itertools
from argparse import Namespace
from typing import Any

import torch

from truestep.bench.components import timings as component_timings
from truestep.bench.measure import harness
from truestep.bench.optim import shapes, side_by_side, situations, targets, timings
from truestep.bench.optim.workload import Workload
from truestep.bench.suites.situations import USUAL_OPTIMIZERS
from truestep.bench.suites.workloads import WORKLOADS
from truestep.impl import optim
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
        self._in_situations = options.command == "bench" and options.situations
        self._with_packages = options.command == "bench" and options.packages
        self._targets: list[targets.BenchTarget] = []
        self._workloads: list[Workload] = []
        self._side_by_side: list[Workload] = []
        self._components: list[str] = []
        if self._in_situations:
            self._choose_for_situations()
        elif self._with_packages:
            self._choose_for_packages()
        else:
            self._choose_for_workloads()
        native.compiler()

    def _choose_for_situations(self) -> None:
        options = self._options
        if given := [name for name in ("workload", "dtype", "factory", "compile") if getattr(options, name)]:
            raise CannotRun(f"--{given[0]} does not apply to --situations, which sets up each case itself.")
        if parts := [text for text in options.targets if components.named_by(Target.parse(text))]:
            raise CannotRun(f"--situations is for optimizers, and does not apply to {parts[0]}.")
        named = options.targets or [f"{optim.__name__}:{name}" for name in USUAL_OPTIMIZERS]
        self._targets = targets.load(named, request.assignments(options.set))
        situations.refuse_others(self._targets)
        self._threads = list(dict.fromkeys(options.threads or [1]))

    def _choose_for_packages(self) -> None:
        options = self._options
        given = [f"--{name}" for name in ("dtype", "set", "factory", "compile") if getattr(options, name)]
        if given := [*options.targets, *given]:
            raise CannotRun(f"{given[0]} does not apply to --packages, which sets up each case itself.")
        self._threads = list(dict.fromkeys(options.threads or [1]))
        self._choose_side_by_side()

    def _choose_side_by_side(self) -> None:
        found = {name: shapes.read(name) for name in self._options.workload or [side_by_side.USUAL_WORKLOAD]}
        self._side_by_side = [Workload(x, found[x], "float32", n) for x in found for n in self._threads]
        for workload in self._side_by_side:
            workload.check_room(self._device)

    def _choose_for_workloads(self) -> None:
        options, device = self._options, self._device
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
        if not (named or options.set or options.factory or options.compile or dtypes != ["float32"]):
            self._choose_side_by_side()

    def run(self) -> dict[str, Any]:
        """The timings of a result file."""
        found: dict[str, Any] = {}
        with console.progress("bench") as progress:
            shared = (self._device, self._effort, self._options.seed, progress)
            if self._in_situations:
                return {"part_timings": situations.measure(self._targets, self._threads, *shared)}
            if self._workloads:
                found |= timings.measure(
                    self._targets, self._workloads, *shared, compiled=self._options.compile
                )
            rows = side_by_side.measure(self._side_by_side, *shared, with_packages=self._with_packages)
            if rows := rows + component_timings.measure(self._components, self._threads, *shared):
                found["part_timings"] = rows
        return found
