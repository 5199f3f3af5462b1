"""Every rule trains in every format that it accepts, on gradients that differ widely within a block."""

import functools
import itertools
from typing import NamedTuple

import pytest
import torch
from stored_runs import make

RULES = {
    "Adadelta": {"lr": 1.0},
    "Adagrad": {"lr": 0.05},
    "Adam": {"lr": 5e-3, "amsgrad": True},
    "AdamW": {"lr": 5e-3},
    "Adamax": {"lr": 1e-2},
    "AdEMAMix": {"lr": 5e-3},
    "ASGD": {"lr": 0.1},
    "CautiousAdamW": {"lr": 5e-3},
    "Lamb": {"lr": 2e-2},
    "Lion": {"lr": 2e-3},
    "NAdam": {"lr": 5e-3},
    "RAdam": {"lr": 2e-2},
    "RMSprop": {"lr": 3e-4, "momentum": 0.9},
    "Rprop": {"lr": 1e-3, "step_sizes": (1e-6, 0.02)},
    "ScheduleFreeAdamW": {"lr": 2e-2},
    "SGD": {"lr": 0.03},
    "StableAdamW": {"lr": 5e-3},
}
STORAGES = {
    "8bit": (torch.float32, {"state_format": "8bit"}),
    "bfloat16 state": (torch.float32, {"state_format": "bfloat16"}),
    "bfloat16 with kahan": (torch.bfloat16, {"rounding": "kahan"}),
    "float16 stochastic": (torch.float16, {"rounding": "stochastic"}),
}
STEPS = 200


class Trained(NamedTuple):
    loss: float
    """As a share of the first."""
    largest_step: float
    """Of a weight in the first layer."""


@functools.cache
def train(name, dtype=torch.float32, **storage):
    generator = torch.Generator().manual_seed(0)
    randn = functools.partial(torch.randn, generator=generator)
    # A row of the first layer is one block. Its inputs span eight decades, and some are dead or rare.
    sizes = torch.cat([torch.ones(16), torch.logspace(0, -8, 40), torch.zeros(4), torch.ones(4)])
    inputs = randn(512, 64) * sizes
    inputs[8:, -4:] = 0
    targets = (inputs @ randn(64, 4) / 4).tanh()
    params = [(randn(16, 64) / 8).to(dtype).requires_grad_(), (randn(4, 16) / 4).to(dtype).requires_grad_()]
    optimizer = make(name, params, **RULES[name], **storage)

    def loss(rows=slice(None)):
        return (
            ((inputs[rows] @ params[0].float().T).tanh() @ params[1].float().T - targets[rows])
            .square()
            .mean()
        )

    first, largest = loss().item(), 0.0
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(torch.randint(512, (64,), generator=generator)).backward()
        before = params[0].detach().float().clone()
        optimizer.step()
        largest = max(largest, (params[0].detach() - before).abs().max().item())
    return Trained(loss().item() / first, largest)


REFUSED = [("ASGD", "8bit"), ("ScheduleFreeAdamW", "8bit")]
JUMPS = {
    ("Adamax", "8bit"): "a signed block has less range than its divisor's, which no root makes up for",
}


def cases(failing):
    for case in itertools.product(RULES, STORAGES):
        marks = [] if case == ("Adam", "8bit") else [pytest.mark.deep]
        if case in failing:
            marks.append(pytest.mark.xfail(reason=failing[case]))
        if case not in REFUSED:
            yield pytest.param(*case, marks=marks)


@pytest.mark.parametrize(("name", "storage"), list(cases({})))
def test_the_loss_falls_as_in_float32(name, storage):
    dtype, options = STORAGES[storage]
    assert train(name, dtype, **options).loss < 1.25 * train(name).loss < 0.1


@pytest.mark.parametrize(("name", "storage"), list(cases(JUMPS)))
def test_no_weight_jumps(name, storage):
    dtype, options = STORAGES[storage]
    spacing = torch.finfo(dtype).eps  # The weights are less than 2.
    assert train(name, dtype, **options).largest_step < 1.5 * train(name).largest_step + spacing
