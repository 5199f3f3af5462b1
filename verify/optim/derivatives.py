"""Checks the derivatives of several differentiable steps, from empty state, against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.errors import UnsatisfiedAssumption
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError, gradcheck, gradgradcheck

from truestep.verify import bounds, oracle
from truestep.verify.core.errors import Violation, blaming
from truestep.verify.core.evidence import Evidence
from truestep.verify.optim import strategies
from truestep.verify.optim.registry import Entry
from truestep.verify.optim.subject import Subject
from truestep.verify.scenario import Param, Scenario

DTYPES = ("float64", "complex128")

# A step is as sharp as sign(g) where a gradient nears zero, and finite differences fail there. With these
# options and offsets of 0.7 or more, neither the decay nor the feedback brings a gradient near it.
_GENTLE = {"lr": st.floats(1e-3, 0.1), "weight_decay": st.sampled_from([0.0, 0.1])}
_FEEDBACK = 0.05
_NUMBERS = ("step", *oracle.SCALAR_STATE)


def scenarios(entry: Entry) -> st.SearchStrategy[Scenario]:
    return st.builds(
        _scenario,
        st.sampled_from(DTYPES),
        strategies.options(entry, _GENTLE),
        steps=st.integers(1, 3),
        seed=st.integers(0, 2**32 - 1),
    )


def fixed_scenarios(entry: Entry) -> list[Scenario]:
    usual = [_scenario("float64", {"lr": 0.1, **options}) for options in ({}, *entry.variants)]
    return [*usual, _scenario("complex128", entry.variants[0])]


def _scenario(dtype: str, options: Any, steps: int = 3, seed: int = 0) -> Scenario:
    return Scenario(dtype, (Param((2,) if dtype == "float64" else ()),), (options,), steps, seed=seed)


def first_order(subject: Subject, scenario: Scenario, evidence: Evidence) -> None:
    """The gradient of parameter and state with respect to the start, every gradient and the learning rate."""
    _check(1, subject, scenario, evidence)


def second_order(subject: Subject, scenario: Scenario, evidence: Evidence) -> None:
    """The gradient of that gradient."""
    _check(2, subject, scenario, evidence)


def _check(order: int, subject: Subject, scenario: Scenario, evidence: Evidence) -> None:
    options = dict(scenario.groups[0])
    lr = torch.tensor(options.pop("lr"), dtype=torch.float64)
    rng = np.random.default_rng(scenario.seed)
    is_complex = getattr(torch, scenario.dtype).is_complex
    shape = (*scenario.params[0].shape, *[2] * is_complex)
    start = torch.tensor(rng.uniform(-1, 1, shape), device=subject.device)
    size = (scenario.steps, *shape)
    offsets = torch.tensor(rng.uniform(0.7, 1.5, size) * rng.choice([-1, 1], size), device=subject.device)

    def train(start: Tensor, offsets: Tensor, lr: Tensor) -> Tensor:
        """One output, since gradcheck passes over any that has been cut from the graph."""
        pack = torch.view_as_complex if is_complex else torch.clone
        param = pack(start).clone()
        optimizer = subject.build([param], {**options, "lr": lr})
        for offset in offsets:
            param.grad = pack(offset) + _FEEDBACK * param.clone()
            optimizer.step()
        ends = [param, *(x for key, x in optimizer.state[param].items() if key not in _NUMBERS)]
        return torch.cat([(torch.view_as_real(x) if is_complex else x).reshape(-1) for x in ends])

    inputs = [x.requires_grad_() for x in (start, offsets, lr)]
    with blaming(f"differentiating the steps of {subject}"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(scenario.seed)
        result = train(*inputs)
        problem = _mismatch(order, train, inputs, scenario.random_directions)
        # Differences across a kink, such as AMSGrad's, say nothing. A fault is still there a little way off.
        nearby = [start, offsets * (1 + 1e-3 * torch.rand(size).to(offsets)), lr]
        at_kink = problem is not None and _mismatch(order, train, nearby, scenario.random_directions) is None
        at_zero = [
            torch.zeros_like(start, requires_grad=True),
            torch.zeros_like(offsets, requires_grad=True),
            lr,
        ]
        finite = problem is not None or _has_finite_derivatives(order, train, at_zero)
    if at_kink:
        raise UnsatisfiedAssumption
    if problem:
        raise Violation(f"derivatives of order {order} differ from finite differences. {problem}")
    if not finite:
        raise Violation(f"derivatives of order {order} are not finite when every gradient is zero")
    evidence.moved += not torch.equal(result[: start.numel()], start.reshape(-1))
    evidence.judged += result.numel() * sum(x.numel() for x in inputs)


def _mismatch(
    order: int, function: Callable[..., Tensor], inputs: Sequence[Tensor], fast: bool
) -> str | None:
    check = gradcheck if order == 1 else gradgradcheck
    try:
        check(
            function,
            tuple(inputs),
            eps=bounds.DIFFERENCE_STEP,
            atol=bounds.DIFFERENCE_ERROR,
            rtol=bounds.DIFFERENCE_ERROR,
            check_undefined_grad=False,
            fast_mode=fast,
        )
    except GradcheckError as error:
        return "With inputs (start, gradients, lr): " + " ".join(str(error).split())[:400]
    return None


def _has_finite_derivatives(order: int, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> bool:
    total = function(*inputs).sum()
    for _ in range(order):
        if total.requires_grad:
            grads = torch.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)
            total = torch.stack([grad.sum().cpu() for grad in grads]).sum()
    return bool(total.isfinite())
