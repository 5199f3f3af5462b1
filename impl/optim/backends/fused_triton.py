"""The fused CUDA back end: one Triton launch for all tensors. The verifier emulates it on the CPU."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from truestep.impl.compiler import codegen
from truestep.impl.compiler.tracing import Program
from truestep.impl.optim.backends.base import Description
from truestep.impl.optim.backends.fused import Fused, Launch, Table, row_type
from truestep.impl.runtime import triton_runtime, uploads

SIGNATURE = {"table": "*i64", "owners": "*i32"}


class FusedTriton(Fused):
    block = 1024

    def __init__(self, program: Program, entries: Sequence[Description]) -> None:
        super().__init__(program, entries)
        # A step uploads each row with its block count, and a row again if its tensors are not flat.
        row_bytes = 2 * self.table.itemsize + 64
        uploads.reserve(self, self.device, len(self.table) * row_bytes)

    @staticmethod
    def source(program: Program, dtype: torch.dtype) -> str:
        return _rendered(program, dtype, interpreted=False)

    def bind(self, table: Table) -> Launch:
        interpreted = triton_runtime.interprets(self.device)
        source = self.source(self.program, self.dtype)
        if interpreted:
            source = _rendered(self.program, self.dtype, interpreted)
        triton_runtime.load(source, interpreted)
        words = torch.from_numpy(table.view(np.int64).reshape(len(table), -1))
        # Each block's row is looked up on the device, so that what a graph uploads does not grow with sizes.
        ends = np.cumsum(self.blocks(table))
        blocks = torch.arange(int(ends[-1]), device=self.device)
        boundaries = uploads.upload(torch.from_numpy(ends), self.device)
        owners = torch.bucketize(blocks, boundaries, right=True, out_int32=True)
        if self.device.type != "cpu":  # Compiles and loads now, so that a failure comes before any change.
            triton_runtime.launch(source, self.device, 0, torch.empty_like(words, device=self.device), owners)
        return functools.partial(_launch, source, words, owners, len(self.program.columns))


@functools.cache
def _rendered(program: Program, dtype: torch.dtype, interpreted: bool) -> str:
    return codegen.render(
        Path(__file__).with_name("kernel.triton.jinja"),
        program,
        dtype,
        kernel=triton_runtime.KERNEL,
        block=FusedTriton.block,
        interpreted=interpreted,
        row_words=row_type(program, dtype).itemsize // 8,
    )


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
    if owners.is_cuda:  # The plan may be dropped while a stream other than the one that made it is reading.
        owners.record_stream(torch.cuda.current_stream(owners.device))
