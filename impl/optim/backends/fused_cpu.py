"""The fused CPU back end: generated C, vectorised by the compiler and run on torch's threads."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truestep.impl.compiler import codegen
from truestep.impl.compiler.tracing import Program
from truestep.impl.optim.backends.fused import Fused, Launch, Table
from truestep.impl.runtime import native

# A thread claims this many elements at a time, so one that loses its core holds up only a little work.
CLAIM = 1 << 16


class _Job(ctypes.Structure):
    _fields_ = (
        ("rows", ctypes.c_void_p),
        ("row_count", ctypes.c_int64),
        ("block_count", ctypes.c_int64),
        ("next_block", ctypes.c_int64),
    )


class FusedCpu(Fused):
    block = 64

    @staticmethod
    @functools.cache
    def source(program: Program, dtype: torch.dtype) -> str:
        template = Path(__file__).with_name("kernel.c.jinja")
        return codegen.render(template, program, dtype, block=FusedCpu.block, claim=CLAIM)

    def bind(self, table: Table) -> Launch:
        worker = native.load(self.source(self.program, self.dtype)).work
        job = _Job(table.ctypes.data, len(table), int(self.blocks(table).sum()), 0)
        claims = max(1, job.block_count * self.block // CLAIM)
        return functools.partial(_launch, worker, table, job, claims)


def _launch(
    worker: Any,
    table: Table,
    job: _Job,
    claims: int,
    scalars: Tensor | None = None,
    skip: Tensor | None = None,
) -> None:
    if scalars is not None:
        table["scalars"] = scalars.numpy()
    job.next_block = 0
    native.run_on_threads(worker, ctypes.addressof(job), min(torch.get_num_threads(), claims))
