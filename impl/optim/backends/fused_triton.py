"""The fused CUDA back end: one Triton launch for all tensors. On the CPU, the same kernel is interpreted."""

import functools
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from truestep.impl.compiler import codegen
from truestep.impl.compiler.tracing import Program
from truestep.impl.optim.backends.fused import Fused, Launch, Table, row_type
from truestep.impl.runtime import triton_runtime, uploads

SIGNATURE = {"table": "*i64", "owners": "*i32"}


class FusedTriton(Fused):
    block = 1024

    @staticmethod
    @functools.cache
    def source(program: Program, dtype: torch.dtype) -> str:
        return codegen.render(
            Path(__file__).with_name("kernel.triton.jinja"),
            program,
            dtype,
            kernel=triton_runtime.KERNEL,
            block=FusedTriton.block,
            row_words=row_type(program, dtype).itemsize // 8,
        )

    def bind(self, table: Table) -> Launch:
        interpreted = self.device.type == "cpu"
        source = self.source(self.program, self.dtype)
        triton_runtime.load(source, interpreted)
        words = torch.from_numpy(table.view(np.int64).reshape(len(table), -1))
        owners = torch.from_numpy(np.repeat(np.arange(len(table), dtype=np.int32), self.blocks(table)))
        uploads.reserve(self.device, words.nbytes + owners.nbytes)
        owners = uploads.upload(owners, self.device)
        if not interpreted:  # Compiles and loads now, so that a failure comes before anything has changed.
            triton_runtime.launch(source, self.device, 0, torch.empty_like(words, device=self.device), owners)
        return functools.partial(_launch, source, words, owners, len(self.program.columns))


def _launch(
    source: str,
    words: Tensor,
    owners: Tensor,
    addresses: int,
    scalars: Tensor | None = None,
    skip: Tensor | None = None,
) -> None:
    """A row of `words` has that many `addresses`, and then the length, the first block and the scalars."""
    words = uploads.upload(words, owners.device)
    if scalars is not None:
        first = (addresses + 2) * 8 // scalars.itemsize
        words.view(scalars.dtype)[:, first : first + scalars.shape[1]] = scalars
    if skip is not None:  # Of a tensor with no length, every lane is masked.
        words[:, addresses].masked_fill_(skip, 0)
    triton_runtime.launch(source, owners.device, len(owners), words, owners)
