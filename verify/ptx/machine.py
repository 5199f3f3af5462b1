"""Runs a decoded kernel on host memory. The loop over operations and lanes is in C."""

import ctypes
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from truestep.impl.errors import KernelUnavailable
from truestep.impl.runtime import native
from truestep.verify.ptx import analysis, decoding, operations, wording
from truestep.verify.ptx.errors import NotEmulated, TooLarge
from truestep.verify.ptx.operations import Operation, Space, Stop
from truestep.verify.ptx.tensors import Extent, LiveStorages

MOST_BYTES = 2 << 30
"""For what is remembered of one launch's accesses."""

_Find = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.POINTER(ctypes.c_uint64))
_storages = LiveStorages()


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("code", "initial", "tensors")),
        ("find", _Find),
        ("most_bytes", ctypes.c_uint64),
        *((name, ctypes.c_uint32) for name in ("operations", "registers", "tensor_count", "granule")),
        *((name, ctypes.c_uint32) for name in ("warps", "shared_bytes", "local_bytes")),
        ("grid", ctypes.c_uint32 * 3),
    )


class _Report(ctypes.Structure):
    _fields_ = (
        ("key", ctypes.c_uint64),
        *((name, ctypes.c_uint32) for name in ("stop", "at", "warp", "other_at", "other_warp")),
    )


class Kernel:
    """`names` are those of the first parameters, and `pointers` the positions of those that are tensors."""

    def __init__(
        self, ptx: str, names: Sequence[str], pointers: Collection[int], warps: int, shared_bytes: int = 0
    ) -> None:
        program = self._program = decoding.decode(ptx, pointers)
        self._names, self._warps = names, warps
        self._code = np.array(list(map(_encoded, program.operations)), np.int32)
        self._registers = np.array(program.registers, np.uint64)
        self._tensors = np.zeros((len(program.parameters) + len(program.tables), 2), np.uint64)
        self._tables = [np.frombuffer(x, np.uint8).copy() for x in program.tables.values()]
        for i, (register, table) in enumerate(zip(program.tables, self._tables, strict=True)):
            self._registers[register] = start = table.ctypes.data
            self._tensors[len(program.parameters) + i] = start, start + table.nbytes
        tracked = (x for x in program.operations if x.op in analysis.ACCESSES and x.space != Space.LOCAL)
        self._launch = _Launch(
            code=self._code.ctypes.data,
            initial=self._registers.ctypes.data,
            tensors=self._tensors.ctypes.data,
            find=_Find(self._find),
            operations=len(self._code),
            registers=len(self._registers),
            tensor_count=len(self._tensors),
            granule=min([4, *(x.type.bits // 8 for x in tracked)]),
            warps=warps,
            shared_bytes=program.shared_bytes + shared_bytes,
            local_bytes=program.local_bytes,
        )
        self._error: BaseException | None = None

    def __len__(self) -> int:
        return len(self._code)

    def launch(
        self, grid: tuple[int, int, int], values: Sequence[int], tensors: Mapping[int, Extent]
    ) -> None:
        """`values` are the bits of the first parameters. Raises `KernelFault` or `NotEmulated`."""
        if math.prod(grid) >= 1 << 24:
            raise TooLarge(f"a launch of the kernel {self._program.name} has too many blocks to emulate")
        for register, value in zip(self._program.parameters, values, strict=False):
            self._registers[register] = value
        for position, extent in tensors.items():
            self._tensors[position] = extent
        self._launch.grid, self._launch.most_bytes, report = grid, MOST_BYTES, _Report()
        launch_kernel()(ctypes.byref(self._launch), ctypes.byref(report))
        if error := self._error:
            self._error = None
            raise error
        if report.stop != Stop.DONE:
            named = {i: (self._names[i], extent) for i, extent in tensors.items()}
            first = wording.Access(report.at, *divmod(report.warp, self._warps))
            second = wording.Access(report.other_at, *divmod(report.other_warp, self._warps))
            raise wording.Stopped(self._program, named, report.key, first, second).error(Stop(report.stop))

    def _find(self, address: int, extent: Any) -> None:
        try:
            extent[0], extent[1] = _storages.find(address)
        except BaseException as error:  # ctypes would drop it, and the access would be taken for an overrun.
            extent[0], extent[1], self._error = 0, 0, error


@functools.cache
def launch_kernel() -> Any:
    """The C function. It is compiled once, and kept in the kernel cache."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    template = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined).get_template(
        "machine.c.jinja"
    )
    names = ("Op", "Flag", "Order", "Rounding", "Shuffle", "Space", "Stop")
    enums = [getattr(operations, name) for name in names]
    try:
        return native.load(
            template.render(enums=enums, special_registers=operations.SPECIAL_REGISTERS)
        ).launch_kernel
    except KernelUnavailable as error:
        raise NotEmulated(f"the emulator is written in C, and could not be built. {error}") from None


def _encoded(x: Operation) -> list[int]:
    types = [field for each in (x.type, x.to) for field in (each.bits, each.signed, each.mantissa)]
    registers = [x.d, x.a, x.b, x.c, x.e, x.guard]
    return [
        *types,
        x.op,
        *registers,
        x.rounding,
        x.flags,
        x.variant,
        x.space,
        x.offset,
        x.alignment,
        x.tensor,
    ]
