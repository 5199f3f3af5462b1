"""The fused CUDA back end: one Triton launch for all tensors. On the CPU, the same kernel is interpreted."""

import functools
import hashlib
import linecache
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from truestep.impl.errors import KernelUnavailable
from truestep.impl.optim.backends import codegen
from truestep.impl.optim.backends.fused import Fused, Table, row_type
from truestep.impl.optim.graph import Program

KERNEL = "truestep_step"

# Triton's defaults for these differ between versions. With no FMA and no flush to zero, a GPU rounds as
# the interpreter and the C kernel do.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False, "enable_reflect_ftz": False}


class FusedTriton(Fused):
    block = 1024

    @staticmethod
    @functools.cache
    def source(program: Program, dtype: torch.dtype) -> str:
        functions = {"maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})", "sqrt": "tl.sqrt({})"}
        if dtype != torch.float64:  # In float32, tl.sqrt and / are approximate on a GPU.
            functions |= {"sqrt": "tl.sqrt_rn({})", "div": "tl.div_rn({}, {})"}
        return codegen.render(
            "kernel.triton.jinja",
            program,
            dtype,
            functions,
            kernel=KERNEL,
            block=FusedTriton.block,
            row_words=row_type(program, dtype).itemsize // 8,
        )

    def bind(self, table: Table) -> Callable[[], None]:
        interpreted = self.device.type == "cpu"
        kernel = _kernel(self.source(self.program, self.dtype), interpreted)
        words = torch.from_numpy(table.view(np.int64))
        owners = torch.from_numpy(np.repeat(np.arange(len(table), dtype=np.int32), self.blocks(table)))

        def interpret() -> None:
            with np.errstate(all="ignore"):  # Lanes outside the mask compute on anything.
                kernel[(len(owners),)](words, owners)

        if interpreted:
            return interpret
        device_owners = self._upload(owners)

        def launch(blocks: int = len(owners)) -> None:
            with torch.cuda.device(self.device):
                kernel[(blocks,)](self._upload(words), device_owners, **OPTIONS)

        launch(0)  # Compiles and loads now, so that a failure comes before anything has changed.
        return launch

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy without waiting. The pinned copy is not reused until the transfer has read it."""
        return tensor.pin_memory().to(self.device, non_blocking=True)


def compile_for(source: str, capability: int) -> Any:
    """Compile a kernel's source for a CUDA compute capability such as 90. This needs no GPU."""
    triton = _triton()
    aligned = [["tt.divisibility", 16]]
    code = triton.compiler.ASTSource(
        _kernel(source, False), {"table": "*i64", "owners": "*i32"}, attrs={(0,): aligned, (1,): aligned}
    )
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    return triton.compile(code, target=target, options=OPTIONS)


@functools.cache
def _kernel(source: str, interpreted: bool) -> Any:
    """The source as a launchable kernel. Triton keeps what it compiles in its own cache.

    The wrapper is chosen here and not by TRITON_INTERPRET, since the interpreter would read a table of
    device addresses as host memory.
    """
    triton = _triton()
    name = f"<truestep kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # For inspect.
    namespace: dict[str, Any] = {"__name__": "truestep_kernel"}
    exec(compile(source, name, "exec"), namespace)
    wrap = triton.runtime.interpreter.InterpretedFunction if interpreted else triton.JITFunction
    return wrap(namespace[KERNEL])


def _triton() -> Any:
    try:
        import triton
        import triton.runtime.interpreter
    except ImportError as error:
        raise KernelUnavailable(
            f"Fused CUDA kernels need Triton, which cannot be imported ({error}). On Linux, run "
            "`pip install triton`; elsewhere, leave out fused=True."
        ) from None
    return triton
