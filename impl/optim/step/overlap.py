"""Orders parameters whose memory overlaps, so that no two of them are stepped at once."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from truestep.impl.tensors import extent, has_memory


def turns(params: Sequence[Tensor]) -> list[int]:
    """Number the parameters so that those whose memory may overlap are stepped one after another."""
    clusters = [id(param) for param in params]
    spans = [
        (param.get_device(), param.data_ptr(), extent(param), i)
        for i, param in enumerate(params)
        if has_memory(param) and param.numel()
    ]
    cluster, end = 0, (-2, 0)
    for device, address, size, i in sorted(spans):
        if (device, address) >= end:
            cluster = clusters[i]
        clusters[i], end = cluster, max(end, (device, address + size))
    return _ranks(clusters)


def _ranks(keys: Sequence[int]) -> list[int]:
    """For each key, how often it came before."""
    seen: Counter[int] = Counter()
    ranks = []
    for key in keys:
        ranks.append(seen[key])
        seen[key] += 1
    return ranks
