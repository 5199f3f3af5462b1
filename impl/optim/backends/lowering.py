"""Puts together the back end that steps a program, from the kind that a group's flags chose."""

import functools
from collections.abc import Sequence

from truestep.impl.compiler.program import Program
from truestep.impl.optim.backends.base import Backend, Description
from truestep.impl.optim.backends.blockwise import Blockwise
from truestep.impl.optim.backends.foreach import Foreach
from truestep.impl.optim.backends.fused import Fused
from truestep.impl.optim.backends.gathered import Gathered, Placed
from truestep.impl.optim.backends.loop import Loop
from truestep.impl.optim.backends.reducing import Reducing, ReducingKernels
from truestep.impl.optim.backends.rows import RoundedRows, Rows, SparseSquares


def lower(kind: type[Backend], program: Program, entries: Sequence[Description]) -> Backend:
    if kind.follows_autograd:
        return kind(program, entries)
    if kind.needs_whole_tensors and program.totals:
        return Blockwise(program, entries)
    if kind.needs_whole_tensors:
        return Gathered(program, entries, kind, kind) if entries[0].shard else kind(program, entries)
    if (shard := entries[0].shard) and not shard.whole_blocks and "8bit" in program.encodings.values():
        return Gathered(program, entries, kind, functools.partial(lower, kind))
    if program.reduces:
        in_passes = ReducingKernels if issubclass(kind, Fused) and not shard else Reducing
        return in_passes(program, entries, functools.partial(lower, kind))
    if shard and program.is_noisy and any(x.shard and x.shard.first_block is None for x in entries):
        return Placed(program, entries, kind, functools.partial(lower, kind))
    if kind is Rows and program.totals:
        return SparseSquares(program, entries)
    if kind is Rows and program.encodings:
        return RoundedRows(program, entries)
    if (program.encodings or program.totals) and kind in (Loop, Foreach):
        return Blockwise(program, entries)
    return kind(program, entries)
