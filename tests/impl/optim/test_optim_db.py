"""PyTorch's own table of configurations and error cases, on these classes."""

import copy
import inspect
import warnings

import pytest
import torch
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

from truestep.impl import optim

INFOS = [info for info in optim_db if info.name != "LBFGS"]
PATHS = [
    (info, flag)
    for info in INFOS
    for flag in (None, "foreach", "fused", "differentiable")
    if flag in (None, *inspect.signature(getattr(optim, info.name)).parameters)
]
# torch's refusals of what these classes can do. They must then step as they do with plain numbers.
ACCEPTED = ("as a Tensor is not supported for capturable=False", "must be either both floats or both Tensors")


def plain(value):
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, torch.Tensor) else value


def train(cls, info, options, dtype=torch.float64, schedulers=(), steps=7):
    generator = torch.Generator().manual_seed(0)
    shapes = [(5, 3), (5, 3), (2, 7)] + [(4,)] * (info.name != "Muon")
    params = [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]
    optimizer = cls(params, **copy.deepcopy(options))
    made = [scheduler(optimizer) for scheduler in schedulers]
    for step in range(steps):
        for param in params:
            grad = torch.randn(param.shape, generator=generator, dtype=dtype)
            param.grad = grad.relu().to_sparse() if info.only_supports_sparse_grads else grad
        optimizer.step()
        for scheduler in made:
            scheduler.step(*[1.0 + step] * isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau))
    return params, optimizer.state_dict()["state"]


def test_only_lbfgs_is_left_out():
    assert len(INFOS) == len(optim_db) - 1 >= 14


@pytest.mark.parametrize(("info", "flag"), PATHS, ids=[f"{info.name}-{flag}" for info, flag in PATHS])
def test_every_configuration_steps_as_in_torch(info, flag):
    # The table gives its capturable cases for a GPU only. torch cannot run those here, but these classes can.
    configurations = info.optim_inputs_func(device="cuda", dtype=torch.float32)
    assert configurations
    for configuration in configurations:
        ours = configuration.kwargs | ({flag: True} if flag else {})
        theirs = {name: plain(x) for name, x in configuration.kwargs.items() if name != "capturable"}
        for dtype in [torch.float64] + [torch.complex128] * info.supports_complex:
            seen = train(getattr(optim, info.name), info, ours, dtype)
            torch.testing.assert_close(
                seen, train(info.optim_cls, info, theirs, dtype), msg=repr(configuration)
            )


@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.name)
def test_its_schedulers(info):
    flag = {"fused": True} if (info, "fused") in PATHS else {}
    for schedulers in info.scheduler_inputs:
        torch.testing.assert_close(
            train(getattr(optim, info.name), info, flag, schedulers=schedulers, steps=15),
            train(info.optim_cls, info, {}, schedulers=schedulers, steps=15),
        )


@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.name)
def test_its_error_cases(info):
    cls = getattr(optim, info.name)
    cases = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert cases
    for case in cases:
        params, options = case.optimizer_error_input.params, case.optimizer_error_input.kwargs
        params = [torch.nn.Parameter(torch.ones(2, 2))] if params is None else params
        if any(words in case.error_regex for words in ACCEPTED):
            numbers = {name: plain(value) for name, value in options.items()}
            torch.testing.assert_close(train(cls, info, options), train(info.optim_cls, info, numbers))
        elif case.error_on == OptimizerErrorEnum.STEP_ERROR:
            optimizer = cls(params, **options)
            with pytest.raises(case.error_type, match=case.error_regex):
                optimizer.step()
        else:
            with (
                warnings.catch_warnings(action="error"),
                pytest.raises(case.error_type, match=case.error_regex),
            ):
                cls(params, **options)
