"""The sound twins of the optimizers in `faults_kernels`."""

from typing import Any

import torch
import triton
from torch import Tensor

from truestep.verify.blackbox.catalogue import kernel_bases as kernels
from truestep.verify.blackbox.catalogue.kernel_bases import BLOCK, KernelSGD


class MasksItsLastBlock(KernelSGD):
    pass


class CountsAfterABarrier(KernelSGD):
    """Every warp loads the step count, and one stores it once they all have."""

    barrier = True

    def launch(self, p: Tensor, g: Tensor, lr: float, state: dict[str, Any]) -> None:
        count = state.setdefault("step", torch.zeros((), dtype=torch.float32, device=p.device))
        kernels.descend_by_count[(1,)](p, g, count, lr, p.numel(), BLOCK, self.barrier)


class SumsAtomically(KernelSGD):
    """One kernel adds up the gradient's norm over its blocks, and the next takes the step."""

    atomic = True

    def launch(self, p: Tensor, g: Tensor, lr: float, state: dict[str, Any]) -> None:
        total = torch.zeros((), dtype=torch.float32, device=p.device)
        kernels.sum_squares[(triton.cdiv(p.numel(), BLOCK),)](g, total, p.numel(), BLOCK, self.atomic)
        super().launch(p, g, lr / (1 + float(total) / p.numel()) ** 0.5, state)


class ChecksAlignment(KernelSGD):
    """Its kernel reads addresses from a table, and is told whether they allow vector accesses."""

    def is_aligned(self, *tensors: Tensor) -> bool:
        return not any(x.data_ptr() % 16 for x in tensors)

    def launch(self, p: Tensor, g: Tensor, lr: float, state: dict[str, Any]) -> None:
        wide, grad = p.float(), g.float()
        table = torch.tensor([wide.data_ptr(), grad.data_ptr()], device=p.device)
        grid = (triton.cdiv(p.numel(), 1024),)
        kernels.descend_by_table[grid](table, lr, p.numel(), 1024, self.is_aligned(wide, grad))
        p.copy_(wide)


class FillsItsSharedMemory(KernelSGD):
    writing_threads = 128

    def launch(self, p: Tensor, g: Tensor, lr: float, state: dict[str, Any]) -> None:
        grid = (triton.cdiv(p.numel(), 128),)
        kernels.descend_through_shared_memory[grid](p, g, lr, p.numel(), self.writing_threads)


class RestoresAfterAutotuning(KernelSGD):
    """One of its blocks has fewer elements than threads, so spare warps load what the first one stores."""

    kernel = kernels.tuned_and_restored

    def launch(self, p: Tensor, g: Tensor, lr: float, state: dict[str, Any]) -> None:
        self.kernel[lambda meta: (triton.cdiv(p.numel(), meta["BLOCK"]),)](p, g, lr, p.numel(), MASKED=True)
