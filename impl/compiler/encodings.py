"""The storage formats in torch operations. Both kernels make the same bits.

docs/storage-formats.md defines them. Values come as a matrix with a row for each block, and so do the stored
tensors: a row of scales has two bytes, and one of compensations two for each place.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from truestep.impl.compiler import rounding
from truestep.impl.compiler.program import Encoding
from truestep.impl.tensors import real

BLOCK = 64

HUGE = 0x7E800000
"""The bits of 2**126. Adding a block's `c` to anything less cannot overflow."""
SIGNED, NOT_FINITE = 32, 64
"""Bits of a scale's second byte."""
SPREADS = {False: (0, 2, 6, 14), True: (6, 7, 10)}
"""By whether a block is signed, the spreads beyond each of which it gives up a bit of precision for range."""

COMPENSATED = {"bfloat16": (27, 23), "float16": (113, 26)}
"""The least biased exponent that counts, and how far below a parameter's the compensation's unit is."""

_EXPONENT, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF


class Noise:
    """For some `blocks` of parameters, by their int64 numbers, each at its `step`. Both are columns."""

    def __init__(self, step: Tensor, blocks: Tensor) -> None:
        key = rounding.mixed(step.long() + rounding.STRIDE)
        start = rounding.mixed((blocks * rounding.STRIDE + key) & rounding.WORD)
        self._start, self._stride = start.int(), rounding.mixed(start ^ key).int()

    def of(self, column: int, places: Tensor | None = None) -> Tensor:
        """32 bits, as int32, for each place in the blocks or for these int32 `places` within them."""
        if places is None:
            places = torch.arange(BLOCK, dtype=torch.int32, device=self._start.device)
        return (self._stride * (places + BLOCK * column)).add_(self._start)


def halfway(device: torch.device) -> Tensor:
    """The noise that rounds to nearest."""
    return torch.full((), -(2**31), dtype=torch.int32, device=device)


def in_blocks(tensor: Tensor) -> Tensor:
    """Its places in rows, padded with zeros."""
    flat = real(tensor).reshape(-1)
    return torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)


def unpadded(blocks: Tensor, like: Tensor) -> Tensor:
    """The reverse, in the shape of the real tensor `like`."""
    return blocks.reshape(-1)[: like.numel()].view(like.shape)


def encode(
    encoding: Encoding | None,
    values: Tensor,
    dtype: torch.dtype,
    noise: Noise | None,
    column: int,
    places: Tensor | None = None,
) -> Sequence[Tensor]:
    """What is stored of `values`: one tensor or two. `noise` may be None where nothing is stochastic."""
    if encoding is None:
        return [values.to(dtype)]
    if encoding == "kahan":
        return encode_compensated(values.float(), dtype)
    assert noise is not None
    if encoding == "8bit":
        return encode_blocks(values.float(), noise.of(column, places))
    return [encode_stochastic(values.float(), dtype, noise.of(column, places))]


def encode_stochastic(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    return rounding.with_noise(values, dtype, noise).to(dtype)


def decode_compensated(param: Tensor, compensation: Tensor) -> Tensor:
    wide = param.float()
    return wide + compensation.view(torch.int16).float() * _unit(wide, param.dtype).view(torch.float32)


def encode_compensated(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    param = values.to(dtype)
    wide = param.float()
    inverse = ((254 << 23) - _unit(wide, dtype)).view(torch.float32)
    units = ((values - wide) * inverse).nan_to_num_(nan=0).clamp_(-(2**15), 2**15 - 1)
    return param, units.to(torch.int16).view(torch.uint8)


def _unit(param: Tensor, dtype: torch.dtype) -> Tensor:
    least, below = COMPENSATED[str(dtype).removeprefix("torch.")]
    return (param.view(torch.int32) & _EXPONENT).clamp_(least << 23, 254 << 23).sub_(below << 23)


def decode_blocks(codes: Tensor, scales: Tensor) -> Tensor:
    exponent, flags = torch.split(scales.int(), 1, dim=1)
    base, largest = exponent << 23, 255 >> (flags // SIGNED & 1)
    codes = codes.int()
    k = codes & largest
    size: Tensor = (k << (flags & 31)).add_(base).view(torch.float32).sub_(base.view(torch.float32))
    infinite = torch.where(flags & NOT_FINITE > 0, largest - 1, 256)
    size.masked_fill_(k == infinite, math.inf).masked_fill_(k > infinite, math.nan)
    return (size.view(torch.int32) | (codes ^ k) << 24).view(torch.float32)


def encode_blocks(values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales. Places past a parameter's end must be zero."""
    size, negative = values.view(torch.int32) & _MAGNITUDE, values < 0
    huge, signed = size >= HUGE, negative.any(1, keepdim=True)
    top = size.masked_fill(huge, 0).amax(1, keepdim=True) >> 23
    spread = top - ((((size - 1) & _MAGNITUDE).amin(1, keepdim=True).clamp_(max=HUGE) + 1) >> 23)
    plain, with_sign = (torch.stack([spread > x for x in SPREADS[kind]]).sum(0) for kind in (False, True))
    coarseness = torch.where(signed, with_sign, plain).int()
    exponent = (top + 2 - (2 << coarseness)).clamp_(min=1)
    base, shift = exponent << 23, 16 + coarseness + signed
    k = (size.view(torch.float32) + base.view(torch.float32)).view(torch.int32).sub_(base)
    k = k.add_(noise >> 32 - shift & (1 << shift) - 1) >> shift
    k = torch.maximum(k, size.clamp_(max=1).mul_(~signed))
    k = torch.where(huge, (255 >> signed.int()) - 1 + values.isnan(), k)
    flags = shift + SIGNED * signed + NOT_FINITE * huge.any(1, keepdim=True)
    return k.add_(negative & (k > 0), alpha=128).to(torch.uint8), torch.cat([exponent, flags], 1).to(
        torch.uint8
    )
