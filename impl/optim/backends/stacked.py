"""The back end for arithmetic that no rule can express, such as products of matrices."""

import abc
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from truestep.impl.compiler import encodings
from truestep.impl.compiler.encodings import in_blocks, unpadded
from truestep.impl.compiler.graph import Node
from truestep.impl.compiler.program import NOISE_STEP, Program
from truestep.impl.compiler.tracing import GRAD_CLIP, GRAD_SCALE
from truestep.impl.optim.backends.base import Backend, Description, Lists, Scalars
from truestep.impl.optim.batched import STACK_CPU, STACK_GPU

Entry = Mapping[str, Tensor]
"""One parameter's tensors, under a program's column names."""


class Stacked(Backend):
    """The program says only which tensors there are and how they are stored, and `update` steps them.

    It takes real tensors, and scalars that are on the host.
    """

    mixes_dtypes = True
    needs_whole_tensors = True
    joins_tensors: ClassVar[bool] = False
    """Whether small tensors of one shape share a stack."""

    def __init__(self, program: Program, entries: Sequence[Description]) -> None:
        super().__init__(program, entries)
        self._names = [name for name, on in program.variant[0] if on is not None]
        self.scalars = [*(Node("option", name=name) for name in self._names), NOISE_STEP]
        self._room = STACK_CPU if entries[0].device.type == "cpu" else STACK_GPU
        self._in_place = {*entries[0].dtypes} == {self.compute_dtype}

    @abc.abstractmethod
    def update(self, stack: Entry, h: Mapping[str, Any]) -> None:
        """Step "param" and the state in place, and leave "grad" alone. Each has a leading axis."""

    def step(self, lists: Lists, scalars: Scalars) -> None:
        alike = defaultdict(list)
        for row, tensors in zip(scalars.which, zip(*lists.values(), strict=True), strict=True):
            if tensors[0].numel():
                alike[row, tensors[0].shape].append(dict(zip(lists, tensors, strict=True)))
        with torch._C._DisableAutocast():  # It would change the products' dtype.
            for (row, shape), entries in alike.items():
                *values, step = scalars.rows[row]
                h = dict(zip(self._names, values, strict=True))
                size = max(1, self._room // shape.numel()) if self.joins_tensors else 1
                for start in range(0, len(entries), size):
                    self._step_stack(entries[start : start + size], h, int(step))

    def _step_stack(self, entries: Sequence[Entry], h: Mapping[str, Any], step: int) -> None:
        for entry in entries if GRAD_SCALE in h else ():
            entry["grad"].mul_(1 / h[GRAD_SCALE])
        if in_place := self._in_place and len(entries) == 1:
            stack = {key: x.unsqueeze(0) for key, x in entries[0].items()}
        else:
            stack = {key: torch.stack([self._read(key, x) for x in entries]) for key in self.program.parts}
        if GRAD_CLIP in h:
            stack["grad"] = stack["grad"] * h[GRAD_CLIP]
        self.update(stack, h)
        for column, key in enumerate(self.program.parts):
            if key != "grad" and not in_place:
                for entry, values in zip(entries, stack[key], strict=True):
                    stored = self._encode(key, values, entry, step, column)
                    for name, new in zip(self.program.parts[key], stored, strict=True):
                        entry[name].copy_(unpadded(new, entry[name]))

    def _read(self, key: str, entry: Entry) -> Tensor:
        values, *rest = (entry[name] for name in self.program.parts[key])
        if self.program.encodings.get(key) == "kahan":
            values = encodings.decode_compensated(values.unsqueeze(-1), *rest).squeeze(-1)
        elif rest:
            values = unpadded(encodings.decode_blocks(in_blocks(values), rest[0].view(-1, 2)), values)
        return values.to(self.compute_dtype)

    def _encode(self, key: str, values: Tensor, entry: Entry, step: int, column: int) -> Sequence[Tensor]:
        if (encoding := self.program.encodings.get(key)) is None:
            return [values]
        blocks = in_blocks(values)
        numbers = torch.arange(len(blocks), device=blocks.device).unsqueeze(1)
        noise = None if encoding == "kahan" else encodings.Noise(numbers.new_full((), step), numbers)
        return encodings.encode(encoding, blocks, entry[self.program.parts[key][0]].dtype, noise, column)
