"""`truestep bench --situations`: a built-in optimizer beside torch's, with the same flags."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal
from unittest import mock

import torch

from truestep.bench.measure.harness import Checked, Comparison, Contender, Effort
from truestep.bench.optim import traffic
from truestep.bench.optim.spot_check import SpotCheck
from truestep.bench.optim.targets import BenchTarget
from truestep.bench.optim.workload import SharedTensors, Workload
from truestep.bench.suites.situations import SITUATIONS, ChangingGradients, Situation
from truestep.bench.suites.workloads import WORKLOADS
from truestep.impl.optim.backends.fused_cpu import FusedCpu
from truestep.verify.core.build import Build
from truestep.verify.core.devices import using_threads
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.progress import Progress, silent

HOST_ALONE = Situation("fused, ResNet-50 with no kernel", "fused", WORKLOADS["resnet50"])
_CHANGING_STEPS = 4
"""How many steps are checked, each with other gradients missing."""


def refuse_others(targets: Sequence[BenchTarget]) -> None:
    for target in targets:
        if target.library != "truestep" or not target.entry:
            raise CannotRun(
                f"--situations cannot time {target.builder.target} as asked. It takes truestep's optimizers "
                "that have an oracle, such as truestep.impl.optim:AdamW, and chooses their flags and groups."
            )


def measure(
    targets: Sequence[BenchTarget],
    threads: Sequence[int],
    device: str,
    effort: Effort,
    seed: int = 0,
    progress: Progress = silent,
) -> list[dict[str, Any]]:
    """The "part_timings" of a result file."""
    situations = [*SITUATIONS.values(), *([HOST_ALONE] if device == "cpu" else [])]
    planned = [
        (count, situation, target)
        for count, situation, target in itertools.product(threads, situations, targets)
        if situation is not HOST_ALONE or _has_one_pass(target)
    ]
    rows = []
    for done, (count, situation, target) in enumerate(planned):
        case = f"{target.name}, {situation.title}"
        progress(case, done, len(planned))
        labels = {"part": "optim", "case": case, "optimizer": target.name, "situation": situation.title}
        workload = Workload(situation.title, situation.shapes, situation.dtype, count)
        with using_threads(count):
            contenders = list(_contenders(target, situation, SharedTensors(workload, device, seed)))
            rows += Comparison(labels, contenders).run(device, effort, seed)
        del contenders  # Before the next tensors are allocated.
    return [row.as_json() for row in rows]


def _has_one_pass(target: BenchTarget) -> bool:
    """Without their kernels, the other passes would leave the host no norms to work with."""
    return not traffic.reading_passes(target.builder.build([torch.zeros(1)], target.builder.fixed))


def _contenders(target: BenchTarget, situation: Situation, tensors: SharedTensors) -> Iterator[Contender]:
    assert target.entry
    entry, options = target.entry, target.builder.fixed
    spot_check = SpotCheck(tensors, entry, options)
    gradients = ChangingGradients(tensors.params, situation.share_with_gradient, tensors.seed)

    def contender(name: str, check: Callable[[], Checked]) -> Contender:
        own = name == "truestep"
        return Contender(name, check, counts=own, is_peer=not own, labels={"contender": name})

    def checked(build: Build, rounding: Literal["once", "each"]) -> Checked:
        if situation.share_with_gradient == 1:
            return spot_check.check(build, rounding, count_calls=False)
        return spot_check.check_changing(build, rounding, gradients, _CHANGING_STEPS)

    ours = functools.partial(situation.build, entry.cls, options)
    if situation is HOST_ALONE:
        yield contender("truestep", functools.partial(_without_kernel, spot_check, ours, tensors))
        return
    yield contender("truestep", functools.partial(checked, ours, "once"))
    if entry.peer and not target.step_options:
        name, theirs = "torch", situation
        if situation.flag and situation.flag not in entry.defaults:
            name, theirs = "torch with no flag", dataclasses.replace(situation, flag=None)
        build = functools.partial(theirs.build, entry.peer, options)
        yield contender(name, functools.partial(checked, build, "each"))


def _without_kernel(spot_check: SpotCheck, build: Build, tensors: SharedTensors) -> Checked:
    """The whole step is checked. Then the same one is built round a kernel that returns at once."""
    spot_check.check(build, "once", count_calls=False)
    optimizer = build(tensors.params)
    with mock.patch.object(FusedCpu, "source", staticmethod(lambda *_: "void work(void *job) {}")):
        for _ in range(3):  # Some rules have another kernel for their first step.
            optimizer.step()
    before = tensors.sampler.sample(tensors.params)
    optimizer.step()
    if (tensors.sampler.sample(tensors.params) != before).any():
        raise CannotRun("the kernel could not be left out of the step")
    return Checked(optimizer.step)
