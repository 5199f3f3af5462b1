"""The fused CUDA back end: one Triton launch for all tensors. On the CPU, the same kernel is interpreted."""

import functools
import hashlib
import linecache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.impl.errors import KernelUnavailable
from truestep.impl.optim.backends import codegen, uploads
from truestep.impl.optim.backends.fused import Fused, Launch, Table, row_type
from truestep.impl.optim.tracing import Program

KERNEL = "truestep_step"

# Triton's defaults for these differ between versions. With no FMA and no flush to zero, a GPU rounds as
# the interpreter and the C kernel do.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False, "enable_reflect_ftz": False}


class FusedTriton(Fused):
    block = 1024

    @staticmethod
    @functools.cache
    def source(program: Program, dtype: torch.dtype) -> str:
        functions = {
            "abs": "tl.abs({})",
            "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
            "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
            "sign": "(({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype))",
            "sqrt": "tl.sqrt({})",
            "where": "tl.where({}, {}, {})",
        }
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

    def bind(self, table: Table) -> Launch:
        interpreted = self.device.type == "cpu"
        kernel = _kernel(self.source(self.program, self.dtype), interpreted)
        words = torch.from_numpy(table.view(np.int64).reshape(len(table), -1))
        owners = torch.from_numpy(np.repeat(np.arange(len(table), dtype=np.int32), self.blocks(table)))
        numel = len(self.program.columns)
        uploads.reserve(self.device, words.nbytes + owners.nbytes)
        device_owners = uploads.upload(owners, self.device)

        def run(blocks: int, device_words: Tensor) -> None:
            if interpreted:
                with np.errstate(all="ignore"):  # Lanes outside the mask compute on anything.
                    kernel[(blocks,)](device_words, device_owners)
            else:
                with torch.cuda.device(self.device):
                    kernel[(blocks,)](device_words, device_owners, **OPTIONS)

        def launch(scalars: Tensor | None = None, skip: Tensor | None = None) -> None:
            device_words = uploads.upload(words, self.device)
            if scalars is not None:
                first = (numel + 2) * 8 // scalars.itemsize
                device_words.view(scalars.dtype)[:, first : first + scalars.shape[1]] = scalars
            if skip is not None:  # Of a tensor with no length, every lane is masked.
                device_words[:, numel].masked_fill_(skip, 0)
            run(len(owners), device_words)

        if not interpreted:  # Compiles and loads now, so that a failure comes before anything has changed.
            run(0, torch.empty_like(words, device=self.device))
        return launch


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
