"""A startup program never overwrites a checkpoint."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from truestep.impl import static


def make():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))


def trained(model, startup, call=lambda model, x: model(x)):
    """A function that takes a step."""
    with static.program_guard(main := static.Program(), startup):
        loss = call(model, static.data("x", [4, 2])).sin().sum()
        static.minimize(loss, torch.optim.SGD(model.parameters(), 0.1))
    return lambda: main.run({"x": torch.randn(4, 2)})


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("called", [True, False], ids=["a module that is called", "only its tensors"])
def test_it_keeps_a_loaded_checkpoint_and_later_goes_back_to_that(called, steps_before, startup):
    model, other = (make() if called else nn.Linear(2, 2) for _ in range(2))
    other(torch.randn(4, 2))
    step = trained(model, startup, lambda m, x: m(x) if called else x @ m.weight + m.bias)
    for _ in range(steps_before):
        startup.run(), step()
    model.load_state_dict(other.state_dict())
    for _ in range(2):
        startup.run()
        torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
        step()


def test_it_keeps_what_was_copied_in_and_initialises_the_rest(startup):
    with static.program_guard(main := static.Program(), startup):
        for name in "ab":
            static.parameter(name, torch.zeros(1), initializer=nn.init.ones_)
        static.parameter("c", torch.zeros(1))
    a, _, c = main.parameters()
    a.data.fill_(5), c.data.fill_(6)
    startup.run()
    assert [x.item() for x in main.parameters()] == [5, 1, 6]


def test_a_checkpoint_can_be_saved_and_loaded_inside_the_guard(startup):
    model, other = make(), make()
    with static.program_guard(static.Program(), startup):
        model(static.data("x", [4, 2]))
        torch.save(other.state_dict(), file := io.BytesIO())
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    startup.run()
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_copy_or_a_pickle_of_the_module_has_no_tie_to_it(startup):
    trained(model := make(), startup)
    startup.run()
    first = copy.deepcopy(model.state_dict())
    copy.deepcopy(model).load_state_dict(make().state_dict())
    startup.run()
    torch.testing.assert_close(model.state_dict(), first, rtol=0, atol=0)
    assert b"truestep" not in pickle.dumps(model)
