"""Checks a tensor with more elements than a 32-bit index can reach."""

from dataclasses import replace

import filelock
import torch
from hypothesis.errors import UnsatisfiedAssumption

from truestep.impl.runtime import kernel_cache
from truestep.verify.core.errors import Violation, blaming
from truestep.verify.core.evidence import Evidence
from truestep.verify.optim.registry import Entry
from truestep.verify.optim.step_recorder import StepRecorder
from truestep.verify.optim.subject import Subject
from truestep.verify.oracle import SCALAR_STATE
from truestep.verify.scenario import Param, Scenario

_PERIOD = 1021
"""A prime, so that an index which wraps round lands on another value."""
_TENSORS = 3
"""Besides the state: the parameter, its gradient, and room to compare them."""


def scenario(entry: Entry, elements: int = 2**31 + 2**20) -> Scenario:
    return Scenario("bfloat16", (Param((elements // _PERIOD, _PERIOD)),), ({**entry.timed_with, "lr": 0.1},))


def steps_whole(subject: Subject, scenario: Scenario, evidence: Evidence) -> None:
    """A tensor of equal rows steps as one such row does, which the other checks compare with the oracle."""
    with filelock.FileLock(kernel_cache.directory() / "large.lock"):  # Workers share the device's memory.
        try:
            _compare(subject, scenario, evidence)
        finally:
            torch.cuda.empty_cache()


def _state_tensors(subject: Subject, scenario: Scenario) -> int:
    recorder = StepRecorder(subject, replace(scenario, params=(Param((1,)),)))
    recorder.set_up(0)
    (change,) = recorder.step()
    return len(change.after.keys() - {"param", *SCALAR_STATE})


def _compare(subject: Subject, scenario: Scenario, evidence: Evidence) -> None:
    (rows, width), dtype = scenario.params[0].shape, getattr(torch, scenario.dtype)
    needed = (_TENSORS + _state_tensors(subject, scenario)) * rows * width * dtype.itemsize
    if subject.device != "cpu" and torch.cuda.mem_get_info(subject.device)[0] < needed:
        raise UnsatisfiedAssumption
    generator = torch.Generator().manual_seed(scenario.seed)
    start, grad = torch.randn(2, width, generator=generator).to(subject.device, dtype)
    small, large = start.clone(), start.repeat(rows, 1)
    small.grad, large.grad = grad, grad.repeat(rows, 1)
    with blaming(f"step() of {subject}"):
        optimizer = subject.build([large, small], scenario.groups[0])
        for _ in range(scenario.steps):
            optimizer.step()
    pairs = {key: (x, optimizer.state[large][key]) for key, x in optimizer.state[small].items() if x.dim()}
    for key, (right, seen) in {"param": (small, large), **pairs}.items():
        if len(wrong := (seen != right).any(dim=1).nonzero()):
            raise Violation(f"{key!r} is wrong in the {width} elements from {int(wrong[0]) * width:,} on")
        evidence.judged += seen.numel()
    evidence.moved += not small.equal(start)
