"""Runs compiled Triton kernels on the CPU, and checks what they do to memory.

Reproducers that users have stored import `emulating` from here. Once this has been imported, truestep's own
Triton kernels are emulated whenever they are given CPU tensors.
"""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator, Sequence

from truestep.impl.runtime import triton_runtime
from truestep.verify.ptx import launches
from truestep.verify.ptx.errors import KernelFault, NotEmulated

__all__ = ["KernelFault", "NotEmulated", "emulating"]

_INTERPRET = "TRITON_INTERPRET"


@contextlib.contextmanager
def emulating(*, or_interpreting: bool = False) -> Iterator[None]:
    """Inside, Triton kernels are compiled for sm_90 and emulated on the CPU tensors that they are given.

    A launch raises `KernelFault` or `NotEmulated`. If the code inside catches that, it is raised at the end.
    With `or_interpreting`, a kernel that cannot be emulated runs unchecked in Triton's interpreter if it can.
    """
    if launches.log.is_open or not (replacements := _replacements()):
        yield
        return
    launches.log.is_open, launches.log.may_interpret = True, or_interpreting
    try:
        # Triton no longer reads the variable, but code that allows CPU tensors only for the interpreter does.
        with _replacing(replacements), _interpreter_variable("1"):
            yield
    except Exception:
        if not launches.log.failure:
            raise
    finally:
        launches.log.is_open, failure = False, launches.log.take_failure()
        launches.log.interpreted.clear()
    if failure:
        raise failure


@contextlib.contextmanager
def for_subjects_on(device: str, *, or_interpreting: bool = False) -> Iterator[None]:
    """Emulates on the CPU only. A failed launch is left to the code inside, which reads `launches.log`."""
    with emulating(or_interpreting=or_interpreting) if device == "cpu" else contextlib.nullcontext():
        try:
            yield
        finally:
            launches.log.take_failure()


def warm_up() -> None:
    """Does the imports once, for all the children of a worker."""
    _replacements()


@functools.cache
def _replacements() -> list[tuple[object, str, object]]:
    """The attributes to set while Triton is emulated. There are none if it is missing."""
    if not importlib.util.find_spec("triton"):
        return []
    with _interpreter_variable("0"):  # Otherwise the functions of Triton's library could not be compiled.
        from truestep.verify.ptx import cuda_calls, driver

    return [*driver.replacements(), *cuda_calls.replacements()]


@contextlib.contextmanager
def _interpreter_variable(value: str) -> Iterator[None]:
    before = os.environ.get(_INTERPRET)
    os.environ[_INTERPRET] = value
    try:
        yield
    finally:
        os.environ.pop(_INTERPRET, None)
        if before is not None:
            os.environ[_INTERPRET] = before


@contextlib.contextmanager
def _replacing(replacements: Sequence[tuple[object, str, object]]) -> Iterator[None]:
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in replacements]
    try:
        for replacement in replacements:
            setattr(*replacement)
        yield
    finally:
        for original in originals:
            setattr(*original)


@contextlib.contextmanager
def _emulating_own_kernel() -> Iterator[None]:
    """ptxas is a third of the time to compile, and the check of machine code runs it on these kernels."""
    with emulating():
        from truestep.verify.ptx import driver

        with _replacing(driver.WITHOUT_PTXAS):
            yield


triton_runtime.emulator = _emulating_own_kernel
