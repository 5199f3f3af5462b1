"""Runs a kernel that cannot be emulated in Triton's interpreter, which shows its values and no hazards."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton import JITFunction
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

_WRONGLY_ROUNDED = re.compile(r"bf16|fp8|e4m3|e5m2")


def run(kernel: Any, types: str, grid: tuple[int, int, int], arguments: Mapping[str, Any]) -> bool:
    """Whether the interpreter could. `types` names those that the kernel takes and converts."""
    if _WRONGLY_ROUNDED.search(types):
        return False
    try:
        with _interpreting_callees(), np.errstate(all="ignore"):  # Masked lanes compute on anything.
            _interpreted(kernel.fn).run(grid=grid, warmup=False, **arguments)
    except InterpreterError:  # As for inline assembly and libdevice. The kernel has compiled, so it is valid.
        return False
    return True


@functools.cache
def _interpreted(function: Any) -> Any:
    return interpreter.InterpretedFunction(function)


def _call(callee: Any, *arguments: Any, **keywords: Any) -> Any:
    """As `InterpretedFunction.__call__`, which would leave the language unfit for the compiler."""
    rewritten = _interpreted(callee.fn).rewrite()
    scope = interpreter._patch_lang(callee.fn)
    try:
        return rewritten(*arguments, **keywords)
    finally:
        scope.restore()


@contextlib.contextmanager
def _interpreting_callees() -> Iterator[None]:
    """Triton's library, such as `tl.sum` and `x.sum()`, was imported to be compiled."""
    methods: dict[str, Any] = {
        name: functools.partialmethod(functools.partial(_call, member))
        for name, member in vars(tl.tensor).items()
        if isinstance(member, JITFunction)
    }
    with mock.patch.object(JITFunction, "__call__", _call), mock.patch.multiple(tl.tensor, **methods):
        yield
