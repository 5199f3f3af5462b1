"""A run raises where eager code does, and a forward cannot catch a refusal and go on."""

import contextlib

import pytest
import torch
from torch import nn

from truestep.impl import static

GOOD, SINGULAR = torch.eye(2) * 4, torch.zeros(2, 2)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, nn.Parameter(GOOD.clone())

    def forward(self, x):
        return self.function(self, x)


def build(body, shape=(2, 2)):
    with static.program_guard(main := static.Program(), startup := static.Program()):
        y = body(static.data("x", shape))
    startup.run()
    return main, y


def asserted(x):
    torch._assert_async(x.sum() > 0, "not positive")
    return x * 2


@pytest.mark.parametrize(
    "function", [torch.linalg.cholesky, torch.linalg.inv, lambda x: torch.linalg.solve(x, GOOD), asserted]
)
def test_an_operation_that_fails_raises_before_the_step(function):
    model = Calls(lambda m, x: function(x @ m.w))

    def body(x):
        static.minimize(loss := model(x).sum(), torch.optim.SGD(model.parameters(), 0.1))
        return loss

    main, loss = build(body)
    exported = main.export([loss])
    for run in (model, exported, lambda x: main.run({"x": x}, loss)):
        with pytest.raises(RuntimeError, match=r"singular|not positive"):
            run(SINGULAR)
    assert torch.equal(model.w, GOOD)
    right = model(GOOD).sum()
    torch.testing.assert_close([*exported(GOOD), *main.run({"x": GOOD}, loss)], [right, right])


def test_so_does_one_on_parameters_alone():
    w = nn.Parameter(GOOD.clone())
    main, y = build(lambda x: x @ torch.linalg.inv(w))
    torch.testing.assert_close(main.run({"x": GOOD}, y), [torch.eye(2)])
    w.data.zero_()
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        main.run({"x": GOOD}, y)


def test_an_operation_that_is_not_needed_is_not_checked():
    main, (_, doubled) = build(lambda x: (torch.linalg.inv(x), x * 2))
    torch.testing.assert_close(main.run({"x": SINGULAR}, doubled), [SINGULAR])


@pytest.mark.parametrize(
    "read",
    [
        lambda m, x: float(x.sum()),
        lambda m, x: m.w.sum().item(),
        lambda m, x: torch.rand(()).item(),
        lambda m, x: x[x > 0].sum(),
        lambda m, x: int(x.shape[0]),
        lambda m, x: max(x.shape[0], 1),
    ],
)
def test_a_refusal_that_a_forward_catches_is_raised_again(read):
    def forward(m, x):
        with contextlib.suppress(Exception):
            return x * read(m, x)
        return x

    with pytest.raises(TypeError, match="The forward caught this"):
        build(Calls(forward), [None, 2])


def test_a_module_under_vmap_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"torch\.vmap .* cannot be recorded"):
        build(torch.vmap(nn.Linear(2, 2)))
