import pytest
import torch

from truestep.impl import optim


@pytest.mark.parametrize(
    ("devices", "flags", "name", "reason"),
    [
        (["cuda:0", "cuda:1"], {}, "foreach", "every parameter is on CUDA"),
        (["cuda", "cpu"], {}, "loop", "not every parameter is on CUDA"),
        (["cpu"], {}, "loop", "not every parameter is on CUDA"),
        (["mps"], {}, "loop", "not every parameter is on CUDA"),
        ([], {}, "loop", "no flag"),
        (["cuda"], {"differentiable": True}, "differentiable", "differentiable=True"),
        (["cuda"], {"foreach": False}, "loop", "foreach=False"),
        (["cuda"], {"fused": False}, "loop", "fused=False"),
        (["cpu"], {"foreach": True}, "foreach", "foreach=True"),
        (["cpu"], {"foreach": True, "fused": False}, "foreach", "foreach=True"),
        (["cpu"], {"fused": True, "foreach": False}, "fused-cpu", "fused=True"),
        (["cuda:1"], {"fused": True}, "fused-triton", "on cuda"),
        (["cuda", "cpu"], {"fused": True}, "fused-cpu+fused-triton", "on cpu and cuda"),
    ],
)
def test_the_choice_and_its_reason(devices, flags, name, reason):
    choice = optim.choose_backend(map(torch.device, devices), **flags)
    assert choice.name == name
    assert reason in choice.reason
    assert str(choice) == f"{name}: {choice.reason}"


def test_fused_on_a_device_without_a_kernel_is_refused():
    with pytest.raises(optim.StepRefused, match=r"on mps.*leave out fused=True"):
        optim.choose_backend(["cpu", "mps"], fused=True)


def test_each_group_runs_on_the_back_end_that_it_reports(param):
    flags = [{}, {"foreach": True}, {"differentiable": True}, {"fused": True}]
    optimizer = optim.Adam([{"params": [param()], **flag} for flag in flags])
    optimizer.step()
    assert [optimizer.backend(i).name for i in range(4)] == ["loop", "foreach", "differentiable", "fused-cpu"]
    ran = [type(x.backend).__name__ for x in sorted(optimizer._plans.plan.batches, key=lambda x: x.groups)]
    assert ran == ["Loop", "Foreach", "Differentiable", "FusedCpu"]


def test_a_flag_that_changes_between_steps_is_followed(param):
    optimizer = optim.SGD([param()])
    optimizer.step()
    assert optimizer.kernel_source() == ""
    optimizer.param_groups[0]["fused"] = True
    optimizer.step()
    assert "sgd on float32" in optimizer.kernel_source()
