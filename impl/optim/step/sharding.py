"""DTensor parameters, as FSDP2 makes them. An elementwise rule steps each rank's own shards."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor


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
