import pytest
import torch

from truestep.impl import optim
from truestep.impl.optim import options


class OnGpu(torch.Tensor):
    """Says that it is on a GPU, and can still be read."""

    is_cpu = False


def on_gpu(value):
    return torch.tensor(value).as_subclass(OnGpu)


def fused(kind, **given):
    param = torch.ones(3)
    param.grad = torch.ones(3)
    return param, kind([param], fused=True, **given)


def test_an_option_on_a_device_is_not_read_back():
    """Reading a meta tensor raises, where reading a GPU's would wait."""
    lr, beta = (torch.tensor(0.5, device="meta") for _ in range(2))
    group = {"lr": lr, "betas": (beta, 0.75)}
    values = options.read(group, group, options.KINDS, stepping=True, on_device=True)
    assert {(values[x].device.type, values[x].dtype) for x in ("lr", "beta1")} == {("meta", torch.float64)}
    assert values["beta2"] == 0.75


def test_a_fused_step_stays_on_the_device_of_its_learning_rate():
    _, optimizer = fused(optim.Adagrad)
    group = optimizer.param_groups[0] | {"lr": torch.tensor(0.5, device="meta")}
    values, on_device = optimizer._options_for_step(group, captured=False, may_skip=False)
    assert (values["lr"].device.type, on_device) == ("meta", True)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"lr": torch.tensor(-0.5)}, "Invalid learning rate"), ({"betas": (on_gpu(1.5), 0.75)}, "Invalid beta")],
)
def test_any_other_fused_step_checks_its_tensor_options(change, message):
    _, optimizer = fused(optim.Adam)
    optimizer.param_groups[0] |= change
    with pytest.raises(ValueError, match=message):
        optimizer.step()


@pytest.mark.parametrize("make", [torch.tensor, on_gpu])
def test_a_tensor_momentum_of_zero_turns_dampening_off_in_a_fused_step(make):
    param, optimizer = fused(optim.SGD, lr=0.25, momentum=make(0.0), dampening=0.5)
    optimizer.step()
    optimizer.step()
    assert param.tolist() == [0.5] * 3
