"""The fused CUDA back end: one Triton launch for all tensors. On the CPU, the same kernel is interpreted."""

import functools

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
        numel = len(self.program.columns)
        uploads.reserve(self.device, words.nbytes + owners.nbytes)
        device_owners = uploads.upload(owners, self.device)

        def launch(scalars: Tensor | None = None, skip: Tensor | None = None) -> None:
            device_words = uploads.upload(words, self.device)
            if scalars is not None:
                first = (numel + 2) * 8 // scalars.itemsize
                device_words.view(scalars.dtype)[:, first : first + scalars.shape[1]] = scalars
            if skip is not None:  # Of a tensor with no length, every lane is masked.
                device_words[:, numel].masked_fill_(skip, 0)
            triton_runtime.launch(source, self.device, len(owners), device_words, device_owners)

        if not interpreted:  # Compiles and loads now, so that a failure comes before anything has changed.
            unread = torch.empty_like(words, device=self.device)
            triton_runtime.launch(source, self.device, 0, unread, device_owners)
        return launch
