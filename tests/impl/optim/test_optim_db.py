"""PyTorch's own table of configurations and error cases, on these classes."""

import copy
import inspect
import warnings

import pytest
import torch
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

from truestep.impl import optim

INFOS = [info for info in optim_db if info.name != "LBFGS"]
# torch's refusals of what these classes can do. They must then step as they do with plain numbers.
ACCEPTED = ("as a Tensor is not supported for capturable=False", "must be either both floats or both Tensors")


def flags_of(info):
    takes = inspect.signature(getattr(optim, info.name)).parameters
    return [{}, *({flag: True} for flag in ("foreach", "fused", "differentiable") if flag in takes)]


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


def flat(result):
    """assert_close takes longer for each tensor than the steps do."""
    params, states = result
    tensors = [*params, *(torch.as_tensor(x[key]) for x in states.values() for key in sorted(x))]
    by_dtype = {x.dtype: [] for x in tensors}
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor.detach().ravel())
    layout = [(i, sorted(x)) for i, x in states.items()], [(x.shape, x.dtype) for x in tensors]
    return layout, [torch.cat(x) for x in by_dtype.values()]


@pytest.mark.parametrize("every_way", [False, pytest.param(True, marks=pytest.mark.deep)])
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.name)
def test_every_configuration_steps_as_in_torch(info, every_way):
    """By default the configurations take the back ends and the dtypes in turn."""
    # The table gives its capturable cases for a GPU only. torch cannot run those here, but these classes can.
    configurations = info.optim_inputs_func(device="cuda", dtype=torch.float32)
    assert configurations
    dtypes, all_flags = [torch.float64] + [torch.complex128] * info.supports_complex, flags_of(info)
    for turn, configuration in enumerate(configurations):
        theirs = {name: plain(x) for name, x in configuration.kwargs.items() if name != "capturable"}
        for dtype in dtypes if every_way else [dtypes[turn // len(all_flags) % len(dtypes)]]:
            layout, expected = flat(train(info.optim_cls, info, theirs, dtype))
            for flags in all_flags if every_way else [all_flags[turn % len(all_flags)]]:
                found = flat(train(getattr(optim, info.name), info, configuration.kwargs | flags, dtype))
                assert found[0] == layout, (configuration, flags)
                torch.testing.assert_close(found[1], expected, msg=f"{configuration}, {flags}, {dtype}")


@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.name)
def test_its_schedulers(info):
    flag = {"fused": True} if {"fused": True} in flags_of(info) else {}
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
