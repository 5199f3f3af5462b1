"""The multilabel margin loss. torch's symbolic form of it counts the padding after -1 as labels."""

import torch
from torch import Tensor
from torch.nn import _reduction


def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    _reduction.get_enum(reduction)  # Which refuses an unknown one.
    if input.dim() > 2 or target.shape != input.shape:
        raise ValueError(f"The input and the target need one shape of up to two sizes, not {input.shape}.")
    scores, labels = torch.atleast_2d(input), torch.atleast_2d(target)
    listed = (labels < 0).cumsum(1) == 0
    labels = labels * listed
    is_label = torch.zeros_like(labels).scatter_add(1, labels, listed.long()) > 0
    hinges = (1 - scores.gather(1, labels)[:, :, None] + scores[:, None, :]).relu()
    counted = listed[:, :, None] & ~is_label[:, None, :]
    losses: Tensor = torch.where(counted, hinges, 0).sum((1, 2)) / scores.shape[1]
    if reduction == "none" and input.dim() == 2:
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()
