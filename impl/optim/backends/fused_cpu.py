"""The fused CPU back end: generated C, vectorised by the compiler and run on torch's threads."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.impl.compiler import codegen, encodings
from truestep.impl.compiler.program import Program
from truestep.impl.optim.backends.base import Description
from truestep.impl.optim.backends.fused import Fused, Launch, Table, is_plain, operands
from truestep.impl.runtime import native
from truestep.impl.tensors import COMPUTE_DTYPE

# A thread claims this many elements at a time, so one that loses its core holds up only a little work.
CLAIM = 1 << 16


TOTALS_BLOCK = 1 << 14
"""A pass that only reads adds up this many elements at a time, wherever a claim begins."""


class _Job(ctypes.Structure):
    _fields_ = (
        ("rows", ctypes.c_void_p),
        ("row_count", ctypes.c_int64),
        ("block_count", ctypes.c_int64),
        ("next_block", ctypes.c_int64),
        ("partials", ctypes.c_void_p),
    )


class FusedCpu(Fused):
    def __init__(self, program: Program, entries: Sequence[Description]) -> None:
        self.block = _block(program)
        super().__init__(program, entries)

    @staticmethod
    @functools.cache
    def source(program: Program, *dtypes: torch.dtype) -> str:
        sizes: dict[str, Any] = {"block": _block(program), "claim": CLAIM}
        if is_plain(program, dtypes):
            return codegen.render(Path(__file__).with_name("kernel.c.jinja"), program, dtypes[0], **sizes)
        template, compute = Path(__file__).with_name("blockwise.c.jinja"), COMPUTE_DTYPE[dtypes[0]]
        return codegen.render(template, program, compute, operands=operands(program, dtypes), **sizes)

    def bind(self, table: Table) -> Launch:
        worker = native.load(self.source(self.program, *self.dtypes)).work
        blocks, partials = int(self.blocks(table).sum()), None
        job = _Job(table.ctypes.data, len(table), blocks, 0)
        if totals := len(self.program.totals):
            partials = torch.from_numpy(np.zeros((totals, blocks)))
            job.partials = partials.data_ptr()
        claims = max(1, blocks * self.block // CLAIM)
        return functools.partial(_launch, worker, table, job, claims, partials)


def _block(program: Program) -> int:
    return TOTALS_BLOCK if program.totals else encodings.BLOCK


def _launch(
    worker: Any,
    table: Table,
    job: _Job,
    claims: int,
    partials: Tensor | None,
    scalars: Tensor | None = None,
    skip: Tensor | None = None,
) -> Tensor | None:
    if skip is not None and skip and partials is None:
        return None
    if scalars is not None:
        table["scalars"] = scalars.numpy()
    job.next_block = 0
    native.run_on_threads(worker, ctypes.addressof(job), min(torch.get_num_threads(), claims))
    return partials
