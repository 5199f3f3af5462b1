"""DTensor parameters, as FSDP2 makes them. A rule steps each rank's own shards."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.impl.compiler.encodings import BLOCK
from truestep.impl.tensors import real_shape


class Shard(NamedTuple):
    """Where a rank's part of a parameter lies in the whole."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: tuple[int, ...]
    """Of the whole, in reals."""
    whole_blocks: bool
    """Whether no block is cut, and the scales can be sharded as the parameter is. All ranks agree on it."""
    first_block: int | None
    """None unless this rank's part is one run of places that starts where a block does."""

    @property
    def length(self) -> int:
        return math.prod(self.shape)

    @property
    def groups(self) -> list[Any]:
        """The process groups whose ranks have different parts."""
        cuts = (i for i, x in enumerate(self.placements) if _dim(x) is not None and self.mesh.size(i) > 1)
        return [self.mesh.get_group(i) for i in cuts]

    def all_reduce(self, totals: Tensor, reductions: Sequence[str]) -> Tensor:
        """Combine the ranks' results, which have a row for each reduction."""
        combined: dict[int, Tensor] = {}
        if sums := [i for i, op in enumerate(reductions) if op != "amax"]:
            part = torch.stack([totals[i] for i in sums])
            for group in self.groups:
                dist.all_reduce(part, group=group)
            combined |= zip(sums, part, strict=True)
        if maxima := [i for i, op in enumerate(reductions) if op == "amax"]:
            part = torch.stack([totals[i] for i in maxima])
            is_nan = part.isnan()  # MAX may lose it.
            part = torch.stack([part.masked_fill(is_nan, 0), is_nan.double()])
            for group in self.groups:
                dist.all_reduce(part, dist.ReduceOp.MAX, group=group)
            combined |= zip(maxima, part[0].masked_fill(part[1] > 0, math.nan), strict=True)
        return torch.stack([combined[i] for i in range(len(reductions))])


def shard_of(param: Any) -> Shard | None:
    """None if it is no DTensor, or if its mesh leaves this rank out."""
    if (where := placement(param)) is None or param.device_mesh.get_coordinate() is None:
        return None
    mesh, placements = where
    shape = real_shape(param)
    rows, *others = own_indices(mesh, placements, shape) or [[range(1)]]
    start = rows[0].start * math.prod(shape[1:]) if rows else 0
    is_run = len(rows) <= 1 and others == [[range(size)] for size in shape[1:]]
    first_block = start // BLOCK if is_run and not start % BLOCK else None
    return Shard(mesh, placements, shape, _keeps_blocks(mesh, placements, shape), first_block)


def own_indices(mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> list[list[range]]:
    """For each dimension of a tensor, the runs of indices that this rank has, in their order there."""
    found = [[range(size)] for size in shape]
    for i, (x, rank) in enumerate(zip(placements, mesh.get_coordinate(), strict=True)):
        if (dim := _dim(x)) is not None:
            pieces = [_chunk(found[dim], _split_factor(x), j) for j in range(_split_factor(x))]
            found[dim] = [run for piece in pieces for run in _chunk(piece, mesh.size(i), rank)]
    return found


def _chunk(runs: Sequence[range], count: int, index: int) -> list[range]:
    """One of the pieces that `torch.chunk` would cut from the runs, joined end to end."""
    size = -(-sum(map(len, runs)) // count)
    start, found = index * size, []
    for run in runs:
        found.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in found if run]


def _keeps_blocks(mesh: Any, placements: Sequence[Any], shape: tuple[int, ...]) -> bool:
    """Whether the placements cut a tensor of `shape` where they cut one with an element for each block."""
    blocks = blocks_shape(shape)
    for dim in {dim for dim in map(_dim, placements) if dim is not None}:
        if dim >= len(blocks):
            return False
        if dim == 0 and len(blocks) == 2:
            continue
        size, count, inner = shape[dim], blocks[dim], math.prod(shape[dim + 1 :])
        cuts = [(mesh.size(i), _split_factor(x)) for i, x in enumerate(placements) if _dim(x) == dim]
        cuts = [(ranks, factor) for ranks, factor in cuts if ranks > 1]
        for i, (ranks, factor) in enumerate(cuts):
            pieces = ranks * factor
            if -(-size // pieces) * inner != -(-count // pieces) * BLOCK:
                return False
            if (factor > 1 or cuts[i + 1 :]) and size % pieces:  # Only the last cut may be uneven.
                return False
            size, count = size // ranks, count // ranks
    return True


def _dim(placement: Any) -> int | None:
    return getattr(placement, "dim", None)


def _split_factor(placement: Any) -> int:
    """FSDP2 over tensor parallelism cuts each of this many pieces, and not the whole."""
    return int(getattr(placement, "split_factor", 1))


def blocks_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """How a tensor's blocks are numbered: by row where they can be, so that they are sharded as rows are."""
    if len(shape) > 1 and (row := math.prod(shape[1:])) % BLOCK == 0:
        return shape[0], row // BLOCK
    return (-(-math.prod(shape) // BLOCK),)


def zeros(like: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Of any shape, and spread as `like` is."""
    from torch.distributed.tensor import DTensor

    mesh, placements, own = like.device_mesh, like.placements, [0]
    if mesh.get_coordinate() is not None:
        own = [sum(map(len, runs)) for runs in own_indices(mesh, placements, shape)]
    part, stride = local(like).new_zeros(own, dtype=dtype), torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=stride)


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
