"""Training with a storage format, and with the noise that such a format is entitled to."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truestep.bench.optim.targets import BenchTarget
from truestep.verify.core import signature

EACH: Sequence[Mapping[str, str]] = (
    {"state_format": "bfloat16"},
    {"state_format": "8bit"},
    {"rounding": "stochastic"},
    {"rounding": "kahan"},
)
"""What `--formats` tries."""
SMALLEST = {"state_format": "8bit", "rounding": "stochastic"}
"""What `truestep run` tries."""

_BFLOAT16 = 7
_FRACTION_BITS = {"bfloat16": _BFLOAT16, "8bit": 3}
"""The 8-bit format has three in its coarsest blocks."""


@dataclass(frozen=True)
class Formats:
    """The model computes in float32 whatever these are, so that runs differ by their optimizers alone."""

    state_format: str | None = None
    rounding: str = "nearest"

    @classmethod
    def of(cls, target: BenchTarget) -> "Formats | None":
        """None unless it was asked to store something in fewer than 32 bits."""
        found = cls(**{key: x for key, x in target.step_options.items() if key in _NAMES})
        return found if found.half_weights or found.state_format in _FRACTION_BITS else None

    @property
    def half_weights(self) -> bool:
        return self.rounding != "nearest"

    @property
    def title(self) -> str:
        state = [f"{self.state_format} state"] if self.state_format else []
        return ", ".join([*state, *([f"{self.rounding} bfloat16 weights"] if self.half_weights else [])])

    def rounded(self, x: Tensor) -> Tensor:
        """As the model of such weights holds them, and their gradients."""
        return x.bfloat16().float() if self.half_weights else x

    @torch.no_grad()
    def imitate(self, weights: Sequence[Tensor], states: Mapping[Tensor, Mapping[str, Any]]) -> None:
        """Round a float32 optimizer's tensors as coarsely, without bias and without the formats' code."""
        bits = _FRACTION_BITS.get(self.state_format or ("bfloat16" if self.half_weights else ""))
        for weight in weights:
            if self.rounding == "stochastic":
                _round_stochastically(weight, _BFLOAT16)
            for x in states.get(weight, {}).values():
                if bits and isinstance(x, Tensor) and (x.shape, x.dtype) == (weight.shape, torch.float32):
                    _round_stochastically(x, bits)


_NAMES = [field.name for field in dataclasses.fields(Formats)]


def without(options: Mapping[str, Any], names: Sequence[str] = _NAMES) -> dict[str, Any]:
    return {key: x for key, x in options.items() if key.removeprefix(signature.GROUP) not in names}


def variants(target: BenchTarget, wanted: Sequence[Mapping[str, str]]) -> Iterator[BenchTarget]:
    """The target with each of these formats that it takes."""
    for options in wanted:
        builder = target.builder.fixing({**target.builder.fixed, **options})
        variant = dataclasses.replace(target, builder=builder, asked={**target.asked, **options})
        if Formats.of(variant):
            try:
                next(iter(builder.backends().values()))([torch.nn.Parameter(torch.ones(2, 2))])
            except (ValueError, TypeError):  # As ScheduleFreeAdamW refuses 8 bits.
                continue
            yield variant


def _round_stochastically(x: Tensor, fraction_bits: int) -> None:
    bits, dropped = x.view(torch.int32), 1 << (23 - fraction_bits)
    bits.add_(torch.randint_like(bits, dropped)).bitwise_and_(-dropped)
