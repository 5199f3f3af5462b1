"""Short runs of the optimizers with storage formats and clipping, and comparisons to the bit."""

import copy
import io

import torch

from truestep.impl import optim

FORMATS = {
    "float32": {"state_format": "float32"},
    "bfloat16": {"state_format": "bfloat16"},
    "8bit": {"state_format": "8bit"},
    "stochastic": {"rounding": "stochastic"},
    "kahan": {"rounding": "kahan"},
    "8bit+kahan": {"state_format": "8bit", "rounding": "kahan"},
}
FLAGS = {"loop": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}
SHAPES = ((3, 64), (67,), (2, 3, 2, 5), (), (0, 2))


def new_params(dtype=torch.bfloat16, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    wide = torch.promote_types(dtype, torch.float32)
    return [torch.randn(x, generator=generator, dtype=wide, device="cpu").to(dtype) for x in shapes]


def make(name, params, **options):
    """`name` may also be a class."""
    momentum = {"momentum": 0.9} if name == "SGD" else {}
    cls = getattr(optim, name) if isinstance(name, str) else name
    optimizer = cls(params, **{"lr": 0.05, **momentum, **options})
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_grads(params, step):
    """They depend on the step and the shape only, and have their parameters' strides if those are dense."""
    for param in params:
        generator = torch.Generator().manual_seed(step)
        wide = torch.complex64 if param.is_complex() else torch.float32
        values = torch.randn(param.shape, generator=generator, dtype=wide, device="cpu")
        param.grad = torch.empty_like(param, dtype=param.grad_dtype).copy_(values)


def run(optimizer, steps):
    """`steps` is a range, or how many to take from the first."""
    for step in range(steps) if isinstance(steps, int) else steps:
        set_grads(params_of(optimizer), step)
        optimizer.step()
    return optimizer


def snapshot(optimizer, params=None):
    params = params_of(optimizer) if params is None else params
    return [{"param": x.detach().clone(), **copy.deepcopy(optimizer.state.get(x, {}))} for x in params]


def options_of(optimizer):
    return [{**group, "params": None} for group in optimizer.param_groups]


def assert_same_bits(actual, expected):
    """Of two snapshots."""
    assert [x.keys() for x in actual] == [x.keys() for x in expected]
    for i, (own, other) in enumerate(zip(actual, expected, strict=True)):
        for key in own:
            a, b = torch.as_tensor(own[key]), torch.as_tensor(other[key])
            assert (a.dtype, a.shape) == (b.dtype, b.shape), (i, key)
            assert torch.equal(_bytes(a), _bytes(b)), (i, key)


def through_a_file(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _bytes(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
