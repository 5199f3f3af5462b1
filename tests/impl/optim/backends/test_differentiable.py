"""`truestep verify` checks derivatives for the start, the gradients and lr. These are the other cases."""

import pytest
import torch

from truestep.impl import optim
from truestep.verify.bounds import DIFFERENCE_ERROR, DIFFERENCE_STEP


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (optim.Adadelta, {"rho": 0.7, "eps": 0.1, "weight_decay": 0.1}),
        (optim.Adagrad, {"lr_decay": 0.3, "initial_accumulator_value": 0.6, "eps": 0.1}),
        (optim.AdamW, {"betas": [0.8, 0.6], "eps": 0.1, "weight_decay": 0.1}),
        (optim.SGD, {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    ],
)
def test_every_option_can_be_learned(cls, options):
    def train(*values):
        weight = torch.tensor([1.0, -2.0], dtype=torch.float64)
        optimizer = cls([weight], lr=0.1, differentiable=True, **dict(zip(options, values, strict=True)))
        for _ in range(3):
            weight.grad = weight.clone().sin() + 2
            optimizer.step()
        return weight

    inputs = [leaf(value) for value in options.values()]
    assert all(grad.all() for grad in torch.autograd.grad(train(*inputs).sum(), inputs))
    assert torch.autograd.gradcheck(
        train, inputs, eps=DIFFERENCE_STEP, atol=DIFFERENCE_ERROR, rtol=DIFFERENCE_ERROR
    )


def test_an_option_has_a_derivative_at_zero():
    decay, weight = leaf(0.0), torch.tensor(3.0, dtype=torch.float64)
    weight.grad = torch.ones_like(weight)
    optim.SGD([weight], lr=0.5, weight_decay=decay, differentiable=True).step()
    assert torch.autograd.grad(weight, decay)[0] == -1.5


def test_an_outer_loop_learns_the_learning_rate():
    """Two steps on x² / 2 leave (1 - lr)² x, so the best rate is 1."""
    lr = leaf(0.1)
    outer = optim.SGD([lr], lr=0.25)
    for _ in range(40):
        weight = leaf(1.0).clone()
        inner = optim.SGD([weight], lr=lr, differentiable=True)
        for _ in range(2):
            (weight.grad,) = torch.autograd.grad(weight.clone().square() / 2, weight, create_graph=True)
            inner.step()
        (lr.grad,) = torch.autograd.grad(weight, lr)
        outer.step()
    assert lr.float() == 1


def test_other_back_ends_record_no_graph(param):
    lr, weight = leaf(0.5), param()
    optim.SGD([weight], lr=lr).step()
    assert (weight[0], weight.requires_grad) == (0.5, False)
