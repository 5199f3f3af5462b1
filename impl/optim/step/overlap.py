"""Orders parameters whose memory overlaps, so that no two of them are stepped at once."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor
from torch.nn import Parameter

from truestep.impl.tensors import extent, has_memory

Span: TypeAlias = tuple[int, int, int] | None
"""A tensor's device, address and extent in bytes, if it has any memory."""


def span(tensor: Tensor) -> Span:
    size = has_memory(tensor) and extent(tensor)
    return (tensor.get_device(), tensor.data_ptr(), size) if size else None


def turns(params: Sequence[Span]) -> list[int]:
    """Number the parameters so that those whose memory may overlap are stepped one after another."""
    spans = [(*param, i) for i, param in enumerate(params) if param]
    clusters, cluster, end = list(range(len(params))), 0, (-2, 0)
    for device, address, size, i in sorted(spans):
        if (device, address) >= end:
            cluster = i
        clusters[i], end = cluster, max(end, (device, address + size))
    return [0] * len(params) if len(set(clusters)) == len(params) else _ranks(clusters)


def place(tensor: Tensor) -> int:
    """A number that is the same for tensors that start at the same element."""
    return (has_memory(tensor) and tensor.data_ptr()) or id(tensor)


def places(tensors: Sequence[Tensor]) -> list[int]:
    """The same for many, and sooner, but tensors without memory may have one place without sharing it."""
    if set(map(type, tensors)) <= {Tensor, Parameter}:
        with contextlib.suppress(RuntimeError):
            return list(filter(None, map(Tensor.data_ptr, tensors)))
    return list(map(place, tensors))


def _ranks(keys: Sequence[int]) -> list[int]:
    """For each key, how often it came before."""
    seen: Counter[int] = Counter()
    ranks = []
    for key in keys:
        ranks.append(seen[key])
        seen[key] += 1
    return ranks
