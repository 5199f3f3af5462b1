"""The parameter shapes that every benchmark steps: `truestep bench`, asv and pytest-benchmark."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

Shape = tuple[int, ...]
_PERIOD = 100_003
"""A large tensor's values repeat, since drawing is slow. A prime matches no kernel's blocks."""


def _resnet50() -> Iterator[Shape]:
    """He et al. 2015, arXiv:1512.03385, table 1, in torchvision's order."""

    def convolution_and_norm(outputs: int, inputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    yield from convolution_and_norm(64, 3, 7)
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            yield from convolution_and_norm(width, channels, 1)
            yield from convolution_and_norm(width, width, 3)
            yield from convolution_and_norm(4 * width, width, 1)
            if block == 0:
                yield from convolution_and_norm(4 * width, channels, 1)
            channels = 4 * width
    yield from [(1000, channels), (1000,)]


def _gpt2() -> Iterator[Shape]:
    """The smallest GPT-2, with the output layer tied to the token embedding."""
    width = 768
    norm = [(width,), (width,)]
    yield from [(50257, width), (1024, width)]
    for _ in range(12):
        yield from [*norm, (width, 3 * width), (3 * width,), (width, width), (width,)]
        yield from [*norm, (width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    yield from norm


WORKLOADS: Mapping[str, Sequence[Shape]] = {
    "resnet50": tuple(_resnet50()),
    "gpt2": tuple(_gpt2()),
    "many-small": ((256,),) * 1000,
}

SMALL_TRANSFORMER: Sequence[Shape] = ((384, 128), (384,), (128, 128), (512, 128), (128, 512), (128,)) * 2
"""Two layers of width 128, for Muon."""


def few_large() -> list[Shape]:
    """A factory of 25 million elements in so few tensors that `torch.compile` is soon done with them."""
    return [(2048, 2048)] * 6


def parameters(
    workload: str | Sequence[Shape], dtype: torch.dtype = torch.float32, device: str = "cpu", seed: int = 0
) -> list[Tensor]:
    """A workload's parameters, each with a gradient."""
    params: list[Tensor] = []
    for shape in WORKLOADS[workload] if isinstance(workload, str) else workload:
        params.append(torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=device)))
        params[-1].grad = torch.empty_like(params[-1])
    randomise([*params, *(param.grad for param in params if param.grad is not None)], seed)
    return params


@torch.no_grad()
def randomise(tensors: Iterable[Tensor], seed: int) -> None:
    """Fill with values of a trained model's size, which no number of steps makes subnormal and slow."""
    generator = None
    for tensor in tensors:
        generator = generator or torch.Generator(tensor.device).manual_seed(seed)
        if tensor.numel() <= _PERIOD or not tensor.is_contiguous():
            tensor.uniform_(-0.05, 0.05, generator=generator)
            continue
        first, others = tensor.view(-1).tensor_split([_PERIOD])
        first.uniform_(-0.05, 0.05, generator=generator)
        whole, rest = others.tensor_split([len(others) // _PERIOD * _PERIOD])
        whole.view(len(whole) // _PERIOD, _PERIOD).copy_(first)
        rest.copy_(first[: len(rest)])
