import pytest
import torch

from truestep.impl.optim import options


def read(group, **how):
    return options.read(group, ["lr", "betas"], options.KINDS, stepping=True, **how)


@pytest.mark.parametrize("how", [{"fused": True}, {"on_device": True}])
def test_an_option_on_a_device_is_not_read_back(how):
    """Reading a meta tensor raises, where reading a GPU's would wait."""
    lr, beta = (torch.tensor(0.5, device="meta") for _ in range(2))
    values = read({"lr": lr, "betas": (beta, 0.75)}, **how)
    assert [(values[x].device.type, values[x].dtype) for x in ("lr", "beta1")] == [
        ("meta", torch.float64)
    ] * 2
    assert values["beta2"] == 0.75


def test_a_fused_step_reads_and_checks_a_tensor_on_the_cpu():
    values = read({"lr": torch.tensor(0.5), "betas": (0.0, 0.75)}, fused=True)
    assert (type(values["lr"]), options.nonzero(values)[:2]) == (float, (("lr", True), ("beta1", False)))
    with pytest.raises(ValueError, match="Invalid learning rate"):
        read({"lr": torch.tensor(-0.5), "betas": (0.0, 0.75)}, fused=True)
