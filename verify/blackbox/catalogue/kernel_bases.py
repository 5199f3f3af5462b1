# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Triton kernels for the catalogue, each with a switch that plants a bug, and a class that launches one."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

BLOCK = 256


@triton.jit
def descend(p, g, lr, n, BLOCK: tl.constexpr, MASKED: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    grad = tl.load(g + at, mask=(at < n) | (not MASKED))
    tl.store(p + at, tl.load(p + at, mask=at < n) - lr * grad, mask=at < n)


@triton.jit
def descend_by_table(table, lr, n, BLOCK: tl.constexpr, ALIGNED: tl.constexpr):
    p, g = tl.load(table).to(tl.pointer_type(tl.float32)), tl.load(table + 1).to(tl.pointer_type(tl.float32))
    if ALIGNED:
        p, g = tl.multiple_of(p, 16), tl.multiple_of(g, 16)
    descend(p, g, lr, n, BLOCK, True)


@triton.jit
def descend_through_shared_memory(p, g, lr, n, WRITES: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    staged = tl.inline_asm_elementwise(
        """{ .shared .align 4 .b8 stage[512]; .reg .b32 slot, base; .reg .pred writes;
        mov.u32 slot, %tid.x; mov.u32 base, stage; mad.lo.u32 slot, slot, 4, base;
        setp.lt.u32 writes, slot, $2; @writes st.shared.b32 [slot], $1; ld.shared.b32 $0, [slot]; }""",
        "=r,r,r",
        [tl.load(g + at, mask=at < n).to(tl.float32), tl.full([128], 4 * WRITES, tl.int32)],
        tl.float32,
        is_pure=False,
        pack=1,
    )
    tl.store(p + at, tl.load(p + at, mask=at < n) - lr * staged, mask=at < n)


@triton.jit
def sum_squares(g, total, n, BLOCK: tl.constexpr, ATOMIC: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    grad = tl.load(g + at, mask=at < n, other=0).to(tl.float32)
    if ATOMIC:
        tl.atomic_add(total, tl.sum(grad * grad))
    else:
        tl.store(total, tl.load(total) + tl.sum(grad * grad))


@triton.jit
def descend_by_count(p, g, count, lr, n, BLOCK: tl.constexpr, BARRIER: tl.constexpr):
    step = tl.load(count) + 1
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        change = lr * tl.load(g + at, mask=at < n) / tl.sqrt(step)
        tl.store(p + at, tl.load(p + at, mask=at < n) - change, mask=at < n)
    if BARRIER:
        tl.debug_barrier()
    tl.store(count, step)


_CONFIGS = [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 1024}, num_warps=8)]
tuned_in_place = triton.autotune(_CONFIGS, key=[])(descend)
tuned_and_restored = triton.autotune(_CONFIGS, key=[], restore_value=["p"])(descend)


class KernelSGD(Optimizer):
    """Gives its kernel flat, contiguous tensors."""

    masked = True

    def __init__(self, params: ParamsT, lr: float = 0.1) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for param in (x for x in group["params"] if x.grad is not None and x.numel()):
                if param.is_complex() or param.grad.is_sparse:
                    raise NotImplementedError("Complex parameters and sparse gradients are not supported.")
                flat = param.contiguous()
                with torch.cuda.device(param.device):
                    self.launch(flat, param.grad.contiguous(), float(group["lr"]), self.state[param])
                param.copy_(flat)
        return loss

    def launch(self, p: Tensor, g: Tensor, lr: float, state: dict[str, Any]) -> None:
        descend[(triton.cdiv(p.numel(), BLOCK),)](p, g, lr, p.numel(), BLOCK, self.masked)
