"""The shapes that `--workload` stands for: a built-in name, a .safetensors file, or module:factory."""

import math
import operator
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truestep.bench.suites.workloads import WORKLOADS, Shape
from truestep.impl.spelling import did_you_mean
from truestep.verify.core import targets
from truestep.verify.core.errors import CannotRun

MOST_TENSORS = 100_000


def read(workload: str) -> tuple[Shape, ...]:
    """A factory's code is run. Empty tensors are left out."""
    if workload in WORKLOADS:
        return tuple(WORKLOADS[workload])
    if workload.lower().endswith(".safetensors"):
        found = _from_header(Path(workload).expanduser())
    elif ":" in workload:
        found = _from_factory(targets.Target.parse(workload))
    else:
        raise CannotRun(
            f"Unknown workload {workload!r}.{did_you_mean(workload, WORKLOADS)} Choose from "
            f"{', '.join(WORKLOADS)}, or give a .safetensors file or module:factory."
        )
    shapes = []
    for count, shape in enumerate(found, 1):
        if count > MOST_TENSORS:
            raise CannotRun(f"{workload} has more than {MOST_TENSORS:,} tensors, which is the limit.")
        if math.prod(shape):
            shapes.append(shape)
    if not shapes:
        raise CannotRun(f"{workload} has no floating-point tensor to step.")
    return tuple(shapes)


def _from_header(path: Path) -> Iterator[Shape]:
    import safetensors

    if not path.is_file():
        raise CannotRun(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            for tensor in map(file.get_slice, file.offset_keys()):
                if tensor.get_dtype().startswith(("F", "BF")):
                    yield tuple(tensor.get_shape())
    except (safetensors.SafetensorError, OSError) as error:
        raise CannotRun(f"{path} is not a whole safetensors file: {error}.") from None


def _from_factory(named: targets.Target) -> Iterator[Shape]:
    if not named.name:
        raise CannotRun(f"Name a function in {named}, as {named}:make_model.")
    targets.expand(named)  # For its hint at a misspelt name.
    try:
        made = getattr(targets.load(named), named.name)()
    except (Exception, SystemExit) as error:
        raise CannotRun(f"Calling {named}() failed: {type(error).__name__}: {error}") from None
    if isinstance(made, torch.nn.Module):
        made = [param for param in made.parameters() if param.requires_grad]
    try:
        yield from map(_shape, made.values() if isinstance(made, Mapping) else made)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CannotRun(
            f"{named}() must return a Module, or a list of tensors or of shapes: {error}."
        ) from None


def _shape(item: Any) -> Shape:
    if isinstance(item, Tensor):
        return tuple(item.shape) if item.is_floating_point() else (0,)
    shape = tuple(map(operator.index, item))
    if min(shape, default=0) < 0:
        raise ValueError(f"{shape} has a negative size")
    return shape
