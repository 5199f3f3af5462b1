"""DTensor parameters, as FSDP2 makes them. A rule steps each rank's own shards."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.impl.compiler.encodings import BLOCK


class Shard(NamedTuple):
    """Where a rank's part of a parameter lies in the whole."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: tuple[int, ...]
    length: int
    """Of the whole, in reals."""
    first_block: int | None
    """None on all ranks, unless each one's part is a run of the whole's blocks."""

    def all_reduce(self, totals: Tensor, reductions: Sequence[str]) -> Tensor:
        """Combine the ranks' results, which have a row for each reduction."""
        groups = [self.mesh.get_group(i) for i, x in enumerate(self.placements) if not x.is_replicate()]
        combined: dict[int, Tensor] = {}
        if sums := [i for i, op in enumerate(reductions) if op != "amax"]:
            part = torch.stack([totals[i] for i in sums])
            for group in groups:
                dist.all_reduce(part, group=group)
            combined |= zip(sums, part, strict=True)
        if maxima := [i for i, op in enumerate(reductions) if op == "amax"]:
            part = torch.stack([totals[i] for i in maxima])
            part = torch.stack(
                [part.masked_fill(part.isnan(), 0), part.isnan().double()]
            )  # MAX may lose NaN.
            for group in groups:
                dist.all_reduce(part, dist.ReduceOp.MAX, group=group)
            combined |= zip(maxima, part[0].masked_fill(part[1] > 0, math.nan), strict=True)
        return torch.stack([combined[i] for i in range(len(reductions))])

    def gather(self, part: Tensor) -> Tensor:
        """The whole of a tensor that is spread as the parameter is, and may have more dimensions."""
        shape = (*self.shape, *part.shape[len(self.shape) :])
        return whole(_from_local(part.detach(), self.mesh, self.placements, shape))

    def cut(self, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(whole, self.mesh, self.placements, src_data_rank=None).to_local()


def shard_of(param: Any) -> Shard | None:
    if (where := placement(param)) is None:
        return None
    from torch.distributed.tensor import Shard as Split

    mesh, placements = where
    shape = (*param.shape, 2) if param.is_complex() else tuple(param.shape)
    cuts = [i for i, x in enumerate(placements) if not x.is_replicate() and mesh.size(i) > 1]
    first_block = None if cuts or not _cuts_only_rows(placements) else 0
    if len(cuts) == 1 and type(placements[cuts[0]]) is Split and _cuts_only_rows(placements):
        ranks, (block_rows, *in_row) = mesh.size(cuts[0]), blocks_shape(shape)
        blocks_each = -(-block_rows // ranks) * math.prod(in_row)
        if -(-shape[0] // ranks) * math.prod(shape[1:]) == blocks_each * BLOCK:
            first_block = mesh.get_local_rank(cuts[0]) * blocks_each
    return Shard(mesh, placements, tuple(param.shape), math.prod(shape), first_block)


def _cuts_only_rows(placements: Sequence[Any]) -> bool:
    return all(x.is_replicate() or getattr(x, "dim", None) == 0 for x in placements)


def blocks_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """How a tensor's blocks are numbered: by row where they can be, so that they are sharded as rows are."""
    if len(shape) > 1 and (row := math.prod(shape[1:])) % BLOCK == 0:
        return shape[0], row // BLOCK
    return (-(-math.prod(shape) // BLOCK),)


def zeros(like: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Of any shape, and spread as `like` is."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    own, _ = compute_local_shape_and_global_offset(shape, like.device_mesh, like.placements)
    return _from_local(local(like).new_zeros(own, dtype=dtype), like.device_mesh, like.placements, shape)


def _from_local(part: Tensor, mesh: Any, placements: Sequence[Any], shape: tuple[int, ...]) -> Tensor:
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part.contiguous(), mesh, placements, shape=torch.Size(shape), stride=stride)


def any_sharded(tensors: Iterable[Any]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Without it, there can be none.
    return module is not None and any(issubclass(x, module.DTensor) for x in set(map(type, tensors)))


def placement(tensor: Any) -> tuple[Any, Any] | None:
    return (tensor.device_mesh, tensor.placements) if any_sharded([tensor]) else None


def local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def aligned(params: Sequence[Any], grads: Sequence[Any]) -> list[Tensor]:
    """The gradients, spread as their parameters are. One that is still partial is reduced."""
    return [
        grad.redistribute(placements=param.placements)
        if placement(param) and placement(grad) and grad.placements != param.placements
        else grad
        for param, grad in zip(params, grads, strict=True)
    ]


def problem(param: Tensor, others: Mapping[str, Any]) -> str | None:
    """Which of `others`, named for a message, is not spread over the ranks as `param` is."""
    wanted = (placement(param), param.shape)
    for what, tensor in others.items():
        if isinstance(tensor, Tensor) and (placement(tensor), tensor.shape) != wanted:
            return f"{what} is not sharded as the parameter is. Shard the model before building the optimizer"
    return None


def whole(tensor: Any) -> Tensor:
    """All of a tensor, gathered from the ranks if it is sharded."""
    found: Tensor = tensor.full_tensor() if placement(tensor) else tensor
    return found


def like(whole: Tensor, tensor: Any) -> Tensor:
    """`whole` cut as `tensor` is, without communication."""
    if (where := placement(tensor)) is None:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, *where, src_data_rank=None)
