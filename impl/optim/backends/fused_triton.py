"""The fused CUDA back end: one Triton launch for all tensors. The verifier emulates it on the CPU."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from truestep.impl.compiler import codegen
from truestep.impl.compiler.program import Program
from truestep.impl.optim.backends.base import Description
from truestep.impl.optim.backends.fused import Fused, Launch, Table, is_plain, operands, row_type
from truestep.impl.runtime import triton_runtime, uploads

SIGNATURE = {"table": "*i64", "owners": "*i32"}


class FusedTriton(Fused):
    block = 1024
    """Of the kernel for one plain dtype."""

    def __init__(self, program: Program, entries: Sequence[Description]) -> None:
        self.block = _block_size(program, [dtype.to_real() for dtype in entries[0].dtypes])
        super().__init__(program, entries)
        # A step uploads each row with a few indices, and a row again if its tensors are not flat.
        row_bytes = 2 * self.table.itemsize + 96
        uploads.reserve(self, self.device, len(self.table) * row_bytes)

    @staticmethod
    def source(program: Program, *dtypes: torch.dtype) -> str:
        return _rendered(program, dtypes, interpreted=False)

    def reduce_table(self, scalars: Tensor | None = None) -> Tensor:
        _keep_for_this_stream(self._block_counts)
        return super().reduce_table(scalars)

    def bind(self, table: Table) -> Launch:
        interpreted = triton_runtime.interprets(self.device)
        source = self.source(self.program, *self.dtypes)
        if interpreted:
            source = _rendered(self.program, tuple(self.dtypes), interpreted)
        triton_runtime.load(source, interpreted)
        words = torch.from_numpy(table.view(np.int64).reshape(len(table), -1))
        # Each block's row is looked up on the device, so that what a graph uploads does not grow with sizes.
        ends = np.cumsum(self.blocks(table))
        blocks = torch.arange(int(ends[-1]), device=self.device)
        boundaries = uploads.upload(torch.from_numpy(ends), self.device)
        owners = torch.bucketize(blocks, boundaries, right=True, out_int32=True)
        partials = None
        if totals := len(self.program.totals):
            partials = torch.empty((totals, len(owners)), dtype=torch.float64, device=self.device)
        if self.device.type != "cpu":  # Compiles and loads now, so that a failure comes before any change.
            table_like = torch.empty_like(words, device=self.device)
            triton_runtime.launch(source, self.device, 0, table_like, owners, *_given(partials))
        return functools.partial(_launch, source, words, owners, len(self.program.columns), partials)


def signature(source: str) -> dict[str, str]:
    """The types of a kernel's arguments."""
    return SIGNATURE | {"partials": "*fp64"} if "(table, owners, partials)" in source else SIGNATURE


def _block_size(program: Program, dtypes: Sequence[torch.dtype]) -> int:
    """Scales, noise and totals cost a thread the same for any number of elements, so it then takes more."""
    return FusedTriton.block * (1 if is_plain(program, dtypes) else 2)


@functools.cache
def _rendered(program: Program, dtypes: tuple[torch.dtype, ...], interpreted: bool) -> str:
    plain = is_plain(program, dtypes)
    return codegen.render(
        Path(__file__).with_name("kernel.triton.jinja" if plain else "blockwise.triton.jinja"),
        program,
        dtypes[0],
        kernel=triton_runtime.KERNEL,
        block=_block_size(program, dtypes),
        threads=32 * triton_runtime.OPTIONS["num_warps"],
        interpreted=interpreted,
        row_words=row_type(program, dtypes[0]).itemsize // 8,
        operands=operands(program, dtypes),
    )


def _given(partials: Tensor | None) -> list[Tensor]:
    return [] if partials is None else [partials]


def _launch(
    source: str,
    words: Tensor,
    owners: Tensor,
    addresses: int,
    partials: Tensor | None,
    scalars: Tensor | None = None,
    skip: Tensor | None = None,
) -> Tensor | None:
    """A row of `words` has that many `addresses`, and then the length, the first block and the scalars."""
    words = uploads.upload(words, owners.device)
    if scalars is not None:
        first = (addresses + 2) * 8 // scalars.itemsize
        words.view(scalars.dtype)[:, first : first + scalars.shape[1]] = scalars
    if skip is not None:  # Of a tensor with no length, every lane is masked.
        words[:, addresses].masked_fill_(skip, 0)
    if len(owners):
        triton_runtime.launch(source, owners.device, len(owners), words, owners, *_given(partials))
    for tensor in (owners, *_given(partials)):
        _keep_for_this_stream(tensor)
    return partials


def _keep_for_this_stream(tensor: Tensor) -> None:
    """The plan may be dropped while a stream other than the one that made it is reading."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
