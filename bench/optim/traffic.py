"""Which tensors a step has to move, and how often."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from truestep.bench.measure import state
from truestep.bench.measure.streaming import StreamingLimit
from truestep.impl.compiler import passes
from truestep.impl.compiler.program import COMPENSATION, codes_and_scales
from truestep.impl.optim.stored_optimizer import StoredOptimizer


def streaming_limit(
    optimizer: Optimizer, params: Sequence[Tensor], grads: Sequence[Tensor]
) -> StreamingLimit:
    """For an optimizer that has stepped. Another library's is taken to need one pass."""
    states = [getattr(optimizer, "state", {}).get(param, {}) for param in params]

    def columns(keys: Sequence[Any] | None) -> list[Sequence[Tensor]]:
        rows = []
        for param, held in zip(params, states, strict=True):
            found = state.dense_tensors(held if keys is None else [held.get(key) for key in keys])
            rows.append([x for x in found if _is_streamed(x, param)])
        return list(itertools.zip_longest(*rows, fillvalue=params[0].new_empty(0)))

    read_first = []
    for names in reading_passes(optimizer):
        keys = [key for name in names for key in (name, *codes_and_scales(name))]
        given = [column for name, column in (("grad", grads), ("param", params)) if name in names]
        read_first.append([*given, *columns([*keys, COMPENSATION] if "param" in names else keys)])
    return StreamingLimit(grads, [params, *columns(None)], read_first)


def reading_passes(optimizer: Optimizer) -> tuple[tuple[str, ...], ...]:
    """What each pass before the one that writes reads: "grad", "param" and keys of the state."""
    if not (isinstance(optimizer, StoredOptimizer) and hasattr(optimizer, "_rule")):
        return ()
    group = optimizer.param_groups[0]
    program = optimizer._first_program(optimizer._read_options(group))
    programs = [each.program for each in passes.split(program).reading]
    if optimizer._max_grad_norm_of(group) is not None:
        programs.insert(0, passes.GRAD_SQUARES)
    inputs = ({str(x.name) for x in each.nodes if x.op == "input" and x.is_tensor} for each in programs)
    return tuple(tuple(sorted(names)) for names in inputs)


def _is_streamed(x: Tensor, param: Tensor) -> bool:
    """Counters are too small to matter, and a step may only read what is larger, such as a preconditioner."""
    if x.device != param.device or not x.is_contiguous() or x.data_ptr() == param.data_ptr():
        return False
    is_number = x.is_floating_point() or x.element_size() == 1
    return is_number and (x.shape == param.shape or (x.dim() > 0 and x.numel() <= 2 * param.numel()))
