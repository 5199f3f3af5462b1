"""Stochastic rounding, as the reference does it. Both kernels make the same bits.

In an embedding, an element's noise is a hash of the seed, the number of the update, the table, the row and
the column. So it does not depend on the order in which rows are visited, on threads, or on what else is in
the batch.
"""

import hashlib

import torch
from torch import Tensor

MULTIPLIERS = (0x7FEB352D, 0x846CA68B)
"""Those of Chris Wellons's lowbias32 mixer, whose shifts are 16, 15 and 16."""
STRIDE = 0x9E3779B9
"""Between the counters of neighbouring columns: 2**32 over the golden ratio."""
WORD = 0xFFFFFFFF


def table_keys(seed: int, update: int, tables: int) -> list[int]:
    """32 bits for each table."""
    stream = hashlib.shake_128(f"{seed} {update}".encode()).digest(4 * tables)
    return [int.from_bytes(stream[4 * table : 4 * table + 4], "little") for table in range(tables)]


def dithered(values: Tensor, dtype: torch.dtype, key: int, rows: Tensor) -> Tensor:
    """The float32 `values` of `rows`, each moved to a neighbour in `dtype` so that its mean is unchanged."""
    row_keys = mixed(mixed((rows & WORD) ^ key) ^ (rows >> 32) ^ key)
    columns = torch.arange(values.shape[1], device=values.device)
    return with_noise(values, dtype, mixed((row_keys[:, None] + columns * STRIDE) & WORD).int())


def with_noise(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """The same, given 32 bits of noise for each value, as int32."""
    dropped = 16 if dtype == torch.bfloat16 else 13

    def rounded(x: Tensor) -> Tensor:
        bits = x.view(torch.int32) + (noise >> 32 - dropped & (1 << dropped) - 1)
        return bits.bitwise_and_(-(1 << dropped)).view(torch.float32)

    if dtype == torch.bfloat16:
        return torch.where(values.isnan(), values, rounded(values))
    # float16's subnormals are as far apart as its smallest normal numbers, so they are rounded among those.
    size, lift = values.abs(), 2.0**-14
    lifted_by = (size < lift) * torch.full((), lift, dtype=torch.float32, device="cpu")
    return torch.where(values.isnan(), values, (rounded(size + lifted_by) - lifted_by).copysign(values))


def mixed(x: Tensor) -> Tensor:
    """On 32-bit words held in int64, since torch has no arithmetic in uint32."""
    x = ((x ^ x >> 16) * MULTIPLIERS[0]) & WORD
    x = ((x ^ x >> 15) * (MULTIPLIERS[1] - 2**32)) & WORD
    return x ^ x >> 16
