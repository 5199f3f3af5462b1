"""Bugs in Triton kernels and in their launches."""

from torch import Tensor

from truestep.verify.blackbox.catalogue import kernel_bases, sound_kernels


class LoadsPastTheEnd(sound_kernels.MasksItsLastBlock):
    """Its kernel loads the gradient without a mask, and so reads beyond the tensor."""

    masked = False


class CountsWithoutABarrier(sound_kernels.CountsAfterABarrier):
    """One warp stores the step count while the others may not yet have loaded it."""

    barrier = False


class LosesPartialSums(sound_kernels.SumsAtomically):
    """Its blocks add to the gradient's norm with a load and a store, and not atomically."""

    atomic = False


class AssumesAlignment(sound_kernels.ChecksAlignment):
    """It promises the compiler aligned addresses, which views of a flat buffer do not have."""

    def is_aligned(self, *tensors: Tensor) -> bool:
        return True


class ReadsUnwrittenSharedMemory(sound_kernels.FillsItsSharedMemory):
    """Its last warp reads its gradients from shared memory, where nothing has put them."""

    writing_threads = 96


class AutotunesInPlace(sound_kernels.RestoresAfterAutotuning):
    """It has no restore_value, so each configuration that the autotuner tries takes a step."""

    kernel = kernel_bases.tuned_in_place
