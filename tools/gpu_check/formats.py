"""Storage formats, reductions and clipping. With a rounded format, every back end makes the same bits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gpu_check.trainer_steps import WARM_UP, captured, require_equal, require_room, taking_turns
from truestep.verify.core.errors import blaming
from truestep.verify.core.evidence import Evidence
from truestep.verify.optim.subject import Subject

_SIZES = (3 * 2048 + 601, 2049, 5, 0)
"""Whole programs of the kernel and a part of one. The second tensor is not aligned."""
_STEPS, _OVERFLOWS_AT = 6, 4
_PART = 1 << 26
"""The elements of a large tensor that are compared at once."""
_ODD_VALUES = (0.0, -0.0, 1e-45, -1e-41, 2.0**-126, 2.0**-24)
_NOT_FINITE = (math.inf, -math.inf, math.nan, 1e30)
"""The last one's square is not."""


@dataclass(frozen=True)
class Stored:
    """An optimizer with parameters of one dtype, and the options under test."""

    optimizer: str
    dtype: str
    options: Mapping[str, Any]

    def __str__(self) -> str:
        return ", ".join([self.optimizer, self.dtype, *(f"{key}={x}" for key, x in self.options.items())])


CASES = (
    Stored("AdamW", "float32", {"state_format": "8bit"}),
    Stored("Lamb", "bfloat16", {"state_format": "8bit", "rounding": "kahan", "max_grad_norm": 1.0}),
    Stored("AdamW", "bfloat16", {"state_format": "8bit", "rounding": "stochastic"}),
    Stored("AdamW", "float16", {"state_format": "float32", "rounding": "kahan"}),
    Stored("SGD", "float16", {"rounding": "stochastic", "max_grad_norm": 1.0}),
    Stored("StableAdamW", "float32", {"state_format": "bfloat16"}),
    Stored("CautiousAdamW", "bfloat16", {"rounding": "stochastic"}),
    Stored("AdEMAMix", "float32", {"state_format": "8bit", "max_grad_norm": 1.0}),
    Stored("ScheduleFreeAdamW", "bfloat16", {"rounding": "kahan"}),
)


def bits_of_the_cpu(given: tuple[Subject, Stored], seed: int, evidence: Evidence) -> None:
    """After each step, on gradients of all sizes and then on some that are not finite."""
    subject, stored = given
    runs = [_Run(x, stored, seed) for x in (replace(subject, backend="loop", device="cpu"), subject)]
    start = runs[0].tensors()
    for step in range(_STEPS):
        for run in runs:
            run.set_gradients(step)
            with blaming(f"step() of {run.subject}"):
                run.optimizer.step()
        require_equal(*(run.tensors() for run in runs), start, f"after step {step + 1}", evidence)


def replayed(given: tuple[Subject, Stored], seed: int, evidence: Evidence) -> None:
    """A graph draws new noise and measures a new norm at each replay, and skips what a step would."""
    subject, stored = given
    runs = [_Run(subject, stored, seed, capturable=True) for _ in range(2)]
    start, takes = runs[0].tensors(), [run.optimizer.step for run in runs]
    for step in range(_STEPS):
        with blaming(f"capturing a step of {subject}"):
            if step == WARM_UP:
                takes[1] = captured(runs[1].optimizer, subject.device)
            for run, take in zip(runs, takes, strict=True):
                run.set_gradients(step)
                take()
        require_equal(*(run.tensors() for run in runs), start, f"after step {step + 1}", evidence)


@taking_turns
def far_blocks(subject: Subject, seed: int, evidence: Evidence) -> None:
    """The kernel and foreach agree on 8-bit state past 2**31 elements, where no two rows draw one noise."""
    width = 1021
    rows = 5 if subject.device == "cpu" else 2**31 // width + 1000
    require_room(subject.device, 11 * rows * width)
    start, grad = torch.randn(2, width, generator=torch.Generator().manual_seed(seed)).bfloat16()
    grad, ends = grad.to(subject.device).repeat(rows, 1), []
    for each in (replace(subject, backend="foreach"), subject):
        param = start.to(subject.device).repeat(rows, 1)
        param.grad, before = grad, param.flatten()[:_PART].clone()
        with blaming(f"step() of {each}"):
            optimizer = each.build([param], {"lr": 0.1, "state_format": "8bit", "rounding": "stochastic"})
            for _ in range(2):
                optimizer.step()
        tensors = [param, *(x for x in optimizer.state[param].values() if x.dim())]
        ends.append([part for x in tensors for part in x.flatten().split(_PART)])
    require_equal(*ends, [before], "in a large tensor", evidence)


class _Run:
    def __init__(self, subject: Subject, stored: Stored, seed: int, **more: Any) -> None:
        self.subject, self._seed = subject, seed
        generator, dtype = torch.Generator().manual_seed(seed), getattr(torch, stored.dtype)
        self._params = [
            torch.randn(size + i % 2, generator=generator).to(subject.device, dtype)[i % 2 :]
            for i, size in enumerate(_SIZES)
        ]
        for param in self._params:
            param.grad = torch.zeros_like(param)
        options = {**subject.entry.timed_with, "lr": 0.01, **stored.options}
        self.optimizer: Optimizer = subject.build(self._params, options)
        self.optimizer.param_groups[0].update(more)  # Not every class takes `capturable` as an argument.

    def set_gradients(self, step: int) -> None:
        """Each block of 64 spans its own number of binades."""
        generator = torch.Generator().manual_seed(self._seed + 1 + step)
        for param in self._params:
            place = torch.arange(len(param))
            binades = torch.rand(len(param), generator=generator) * (place // 64 % 24)
            values = torch.randn(len(param), generator=generator).sign() * 2**-binades
            for i, odd in enumerate(_ODD_VALUES):
                values[61 * i :: 997] = odd
            if step == _OVERFLOWS_AT:
                for i, odd in enumerate(_NOT_FINITE):
                    values[2100 + 100 * i :: 4096] = odd
            assert param.grad is not None
            param.grad.copy_(values.to(param.dtype))

    def tensors(self) -> list[Tensor]:
        """Copies on the CPU, of the parameters, the state's tensors and the step counts."""
        states = (self.optimizer.state.get(param, {}) for param in self._params)
        held = [x for state in states for key, x in sorted(state.items()) if x.dim() or key == "step"]
        return [x.to("cpu", torch.float64, copy=True) for x in (*self._params, *held)]
