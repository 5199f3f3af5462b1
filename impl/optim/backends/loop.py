"""The back end that steps one tensor at a time, with the calls of the foreach schedule."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.impl.compiler import eager
from truestep.impl.compiler.program import Program
from truestep.impl.optim.backends.base import Backend, Description, Lists, Scalars
from truestep.impl.optim.backends.foreach_schedule import Call, schedule
from truestep.impl.tensors import CPU, pieces, real

# A large tensor is stepped in pieces, so that each call finds the last one's result in the cache. A thread's
# share of a piece has at least this many elements, or the calls would cost more than the cache saves.
CPU_PIECE = 1 << 16
# A step that makes no temporary has less to gain from the cache, and its pieces are this many times as large.
_IN_PLACE_FACTOR = 16

_METHODS = {"maximum": "clamp_min", "minimum": "clamp_max"}
_KEYWORDS = {"add": "alpha=", "addcmul": "value=", "addcdiv": "value="}


def piece_size(tensors: int, dtype: torch.dtype) -> int:
    """The least if that many pieces fit in a core's own cache, and otherwise what suits the shared one."""
    threads = torch.get_num_threads()
    if tensors * CPU_PIECE * dtype.itemsize <= torch.cpu.get_capabilities().get("l2_cache_size", 0):
        return CPU_PIECE * threads
    return 2 * CPU_PIECE * max(2, threads)


class Loop(Backend):
    mixes_dtypes = True

    def __init__(self, program: Program, entries: Sequence[Description]) -> None:
        super().__init__(program, entries)
        self.calls = schedule(program)
        self.scalars = [*dict.fromkeys([*program.scalars, *(x for call in self.calls for x in call.terms)])]
        dtypes = entries[0].dtypes
        self._complex, self._on_cpu = dtypes[0].is_complex, entries[0].device.type == "cpu"
        self._widens = any(dtype.to_real() != self.compute_dtype for dtype in dtypes)
        self._written = [i for i, name in enumerate(program.columns) if name in program.outputs]
        self._bind = _compiled(program, tuple(self.calls), tuple(self.scalars))
        self._widen = Tensor.double if self.compute_dtype == torch.float64 else Tensor.float
        in_place = not self._widens and all(call.in_place for call in self.calls)
        self._piece_factor = _IN_PLACE_FACTOR if in_place else 1
        longest = max(entry.length for entry in entries)
        self._may_cut = self._on_cpu and longest > CPU_PIECE * self._piece_factor

    def step(self, lists: Lists, scalars: Scalars) -> None:
        steps = self.steps_by_row(scalars)
        limit = self._may_cut and piece_size(len(lists) + 1, self.compute_dtype) * self._piece_factor
        for row, tensors in zip(scalars.which, zip(*lists.values(), strict=True), strict=True):
            if self._complex:
                tensors = tuple(map(real, tensors))
            if limit and tensors[0].numel() > limit:
                for piece in pieces(tensors, limit):
                    steps[row](*piece)
            else:
                steps[row](*tensors)

    def steps_by_row(self, scalars: Scalars) -> list[Callable[..., None]]:
        """For each row of scalars, the function that steps one entry's real tensors."""
        if isinstance(scalars.rows, Tensor):
            rows = scalars.rows[:, : len(self.program.scalars)]
            return [functools.partial(self._step_out_of_place, row, scalars.skip) for row in rows]
        steps = [self._bind(self.compute_dtype, *row) for row in scalars.rows]
        return [functools.partial(self._step_widened, step) for step in steps] if self._widens else steps

    def _step_widened(self, step: Callable[..., None], *tensors: Tensor) -> None:
        wide = list(map(self._widen, tensors))
        step(*wide)
        for i in self._written:
            if wide[i] is not tensors[i]:
                tensors[i].copy_(wide[i])

    def _step_out_of_place(self, scalars: Tensor, skip: Tensor | None, *entry: Tensor) -> None:
        """The rule as it is written, since calls such as `addcmul_` take no scalar that is on the device."""
        tensors = dict(zip(self.program.columns, entry, strict=True))
        inputs = {name: tensor.to(self.compute_dtype) for name, tensor in tensors.items()}
        new = eager.run(self.program, inputs, scalars)
        for name, node in self.program.outputs.items():
            if node.op == "input":  # Passed through unchanged: another output may be about to replace it.
                new[name] = new[name].clone()
        if skip is not None:
            new = {name: torch.where(skip, inputs[name], value) for name, value in new.items()}
        for name, value in new.items():
            tensors[name].copy_(value)


@functools.cache
def _compiled(program: Program, calls: Sequence[Call], scalars: Sequence[Any]) -> Callable[..., Any]:
    """`bind(dtype, *scalars)`, which gives `step(*tensors)`. On a small tensor, calls are all of the cost."""
    terms = {node: f"s{i}" for i, node in enumerate(scalars)}
    places = {name: f"t{i}" for i, name in enumerate(program.columns)}
    header = f"def bind(dtype, {', '.join(terms.values())}):"
    signature = f"    def step({', '.join(places.values())}):"
    wrapped, body = set(), []
    for call in calls:
        operands = [places[name] for name in call.operands]
        result = places.setdefault(call.result, f"t{len(places)}")
        if call.scalar is not None and len(operands) == 1 and call.op in ("add", "sub", "mul", "div"):
            # torch would wrap a number in a tensor and convert that, at every call.
            wrapped.add(terms[call.scalar])
            body.append(f"{result} = {_text(call, [*operands, terms[call.scalar] + '_tensor'], {})}")
        else:
            body.append(f"{result} = {_text(call, operands, terms)}")
        body += [f"del {places[name]}" for name in call.frees]
    lines = [
        header,
        *(f"    {x}_tensor = scalar_tensor({x}, dtype=dtype, device=CPU)" for x in sorted(wrapped)),
        signature,
        *(f"        {line}" for line in body or ["pass"]),
        "    return step",
    ]
    namespace: dict[str, Any] = {"scalar_tensor": torch.scalar_tensor, "compute": eager.compute, "CPU": CPU}
    exec("\n".join(lines), namespace)
    bind: Callable[..., Any] = namespace["bind"]
    return bind


def _text(call: Call, operands: Sequence[str], terms: Mapping[Any, str]) -> str:
    if call.each is not None:
        tensors = iter(operands)
        args = [next(tensors) if arg.is_tensor else terms[arg] for arg in call.each.args]
        return f"compute({call.op!r}, [{', '.join(args)}], dtype, t0.device)"
    first, *args = operands
    if call.scalar in terms:
        args.append((_KEYWORDS.get(call.op, "") if args else "") + terms[call.scalar])
    return f"{first}.{_METHODS.get(call.op, call.op)}{'_' * call.in_place}({', '.join(args)})"
