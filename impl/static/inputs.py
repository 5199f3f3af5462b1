"""What a program starts from: data that is fed, and parameters."""

import contextlib
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from truestep.impl.static import capture, context, tensors
from truestep.impl.static.core import Core
from truestep.impl.static.variable import Variable


def data(
    name: str,
    shape: Sequence[int | None],
    dtype: torch.dtype | str | None = None,
    *,
    stop_gradient: bool = True,
    device: torch.device | str | None = None,
) -> Variable:
    """An input that each run feeds by `name`. A size of None or -1 is free."""
    core = context.main()
    _check_name(core, name)
    kind = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype or torch.get_default_dtype()
    if not isinstance(kind, torch.dtype):
        raise TypeError(f"The dtype of {name} must be one of torch's, or its name, and not {dtype!r}.")
    try:
        fixed = [-1 if size is None else operator.index(size) for size in shape]
    except TypeError:
        raise TypeError(
            f"The shape of {name} must be a list of whole numbers and None, not {shape!r}."
        ) from None
    if min(fixed, default=0) < -1:
        raise ValueError(f"The shape of {name} has a negative size: {shape!r}. None or -1 is a free one.")
    device = torch.get_default_device() if device is None else device
    with capture.building(core):
        sizes = [core.sizes.free(name, axis) if size == -1 else size for axis, size in enumerate(fixed)]
        with core.fakes, core.sizes.inside_torch():
            fake = torch.empty(sizes, dtype=kind, device=device)
        node = core.add("placeholder", "data", val=fake, name=name)
        for axis, size in enumerate(sizes):
            if isinstance(size, torch.SymInt):
                measured = core.add("call_function", torch.ops.aten.sym_size.int, (node, axis), val=size)
                core.put(core.size_nodes, size.node.expr, measured)
        variable = Variable(core, node)
        variable.stop_gradient = stop_gradient
    return variable


def parameter(
    name: str, value: Tensor, *, initializer: Callable[[Tensor], object] | None = None, trainable: bool = True
) -> Variable:
    """A new parameter like `value`. The startup program calls `initializer` on it, or copies `value` in."""
    core = context.main()
    _check_name(core, name)
    if not isinstance(value, Tensor) or isinstance(value, Variable):
        raise TypeError(f"The value of {name} must be a real tensor, not {value!r:.60}.")
    if not (initializer is None or callable(initializer)):
        raise TypeError(f"The initializer of {name} must be a function such as nn.init.normal_.")
    recording = context.watcher()
    with recording.generators.setting_up() if recording else contextlib.nullcontext(), capture.building(core):
        made = nn.Parameter(value.detach().clone(), trainable)
        known = tensors.facts(made)
        known.name, known.initializer = name, initializer
        return tensors.lift(core, made)


def _check_name(core: Core, name: object) -> None:
    if not isinstance(name, str) or not name or name[0] == "%":
        raise ValueError(f"A name must be a string that does not start with %, not {name!r:.60}.")
    if name in core.names:
        raise ValueError(f"The program already has a value named {name}.")
