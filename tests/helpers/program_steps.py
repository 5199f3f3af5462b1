"""Runs the same code as a program and eagerly, and requires the same results or a refusal without a trace."""

import pickle
import random

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from truestep.impl import static

REFUSALS = (TypeError, NotImplementedError)


class Refused(Exception):
    """Recording raised, and left everything as it was."""


def python_state(model):
    """The modules' attributes, parameters and buffers, as plain data."""

    def plain(x):
        assert not isinstance(x, static.Variable)
        if isinstance(x, torch.Tensor):
            return None if nn.parameter.is_lazy(x) else x.detach().clone()
        return x if isinstance(x, int | float) else None

    return {
        f"{path}.{name}": pytree.tree_leaves(pytree.tree_map(plain, value))
        for path, module in model.named_modules()
        for name, value in (vars(module) | module._parameters | module._buffers).items()
        if name == "training" or name not in vars(nn.Module())
    }


def generator_states():
    return torch.get_rng_state().tolist(), random.getstate(), pickle.dumps(np.random.get_state())


def compare(make, body, feeds, *, free=(), after=None, between=None, **tolerance):
    """`body(model, *inputs)` gives the outputs, and `after(model)` follows the optimizer's step.

    `feeds` has the inputs of each step, and `free` the places of those whose first size is free. Raises
    Refused, or AssertionError for any difference in outputs, gradients, state or the generator.
    """
    seed = torch.get_rng_state()
    twin = make()
    torch.set_rng_state(seed)
    model = make()
    before = python_state(model), generator_states()
    main, startup = static.Program(), static.Program()
    try:
        with static.program_guard(main, startup):
            inputs = [
                static.data(f"x{i}", [None, *x.shape[1:]] if i in free else x.shape, x.dtype)
                for i, x in enumerate(feeds[0])
            ]
            for x, fed in zip(inputs, feeds[0], strict=True):
                x.stop_gradient = not fed.requires_grad
            outputs = _tensors(body(model, *inputs))
            slopes = _record_step(model, inputs, _loss(outputs))
            if after:
                after(model)
    except REFUSALS as error:
        torch.testing.assert_close(python_state(model), before[0], rtol=0, atol=0, equal_nan=True)
        assert generator_states() == before[1]
        raise Refused(str(error)) from error
    torch.testing.assert_close(python_state(model), before[0], rtol=0, atol=0, equal_nan=True)
    assert generator_states() == before[1]
    startup.run()
    for step, feed in enumerate(feeds):
        if between and step:
            between(model), between(twin)
        torch.manual_seed(step)
        found = main.run({f"x{i}": x for i, x in enumerate(feed)}, [*outputs, *slopes.values()])
        torch.manual_seed(step)
        right = _eager_step(twin, body, feed, slopes, after)
        torch.testing.assert_close(found, right, equal_nan=True, **tolerance)
        torch.testing.assert_close(python_state(model), python_state(twin), equal_nan=True, **tolerance)
    return main, startup, model


def _tensors(outputs):
    return [x for x in pytree.tree_leaves(outputs) if isinstance(x, torch.Tensor)]


def _loss(outputs):
    return sum((x.sin().mean() for x in outputs if x.is_floating_point()), torch.zeros(()))


def _record_step(model, inputs, loss):
    """The gradients of the inputs, by place. Those of the parameters show in what SGD makes of them."""
    slopes = dict(enumerate(static.gradients(loss, inputs))) if isinstance(loss, static.Variable) else {}
    own = [x for x in model.parameters() if x.requires_grad]
    if own and any(x is not None for x in static.gradients(loss, own)):
        static.minimize(loss, torch.optim.SGD(own, lr=0.5))
    return {i: x for i, x in slopes.items() if x is not None}


def _eager_step(model, body, feed, slopes, after):
    leaves = [x.detach().requires_grad_(x.requires_grad) for x in feed]
    outputs = _tensors(body(model, *(x.clone() for x in leaves)))
    kept = [x.detach().clone() for x in outputs]
    model.zero_grad()
    if (loss := _loss(outputs)).requires_grad:
        loss.backward()
    if own := list(model.parameters()):
        torch.optim.SGD(own, lr=0.5).step()
    if after:
        after(model)
    assert all(i in slopes or x.grad is None or not x.grad.any() for i, x in enumerate(leaves))
    return [*kept, *(torch.zeros_like(feed[i]) if leaves[i].grad is None else leaves[i].grad for i in slopes)]
