"""A test case as plain data, whose repr rebuilds it, and the tensors that it stands for.

Reproducers that users have stored import `Param` and `Scenario` from here.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.verify.core.literals import keywords

DTYPES = ("float32", "float64", "float16", "bfloat16", "complex64", "complex128")
LAYOUTS = ("contiguous", "offset", "transposed", "channels_last", "strided")
VALUES = ("ordinary", "mixed", "zero", "tiny")

_GUARD = 64
"""Elements of guard memory on each side of a tensor. This keeps its start aligned."""
_SENTINEL = 7.0


@dataclass(frozen=True)
class Param:
    """A parameter, and how its gradients come."""

    shape: tuple[int, ...]
    values: str = "mixed"
    grads: str = "mixed"
    layout: str = "contiguous"
    grad_layout: str | None = None
    """None: the parameter's own."""
    state_layout: str | None = None
    """If set, its state is moved into this layout after the first step."""
    dtype: str | None = None
    """None: the scenario's."""
    group: int = 0
    missing: tuple[int, ...] = ()
    """The steps, from 0, in which it has no gradient."""
    not_finite: tuple[int, ...] = ()
    """The steps in which its gradient's last element is infinite, or in an even step NaN."""


@dataclass(frozen=True)
class Scenario:
    dtype: str
    params: tuple[Param, ...]
    groups: tuple[Mapping[str, Any], ...] = ({},)
    """Each group's options. Those left out take the optimizer's defaults."""
    steps: int = 3
    late: int = 0
    """Added to every step count after the first step."""
    lr_factor: float = 1.0
    """A schedule multiplies lr by this after every step."""
    tensor_lr: bool = False
    reuse_grads: bool = False
    threads: int = 1
    seed: int = 0
    capability: int | None = None
    """The one GPU architecture to compile for, if not all."""
    random_directions: bool = False
    """Whether derivatives are compared along random directions, as gradcheck's `fast_mode` does."""

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Scenario":
        return cls(**{**fields, "params": tuple(Param(**param) for param in fields["params"])})

    def describe(self) -> str:
        """What a reader needs first. The reproducer has all of it."""
        used = sorted({param.group for param in self.params})
        options = " and ".join(keywords(self.groups[group]) or "default options" for group in used)
        tensors = [
            f"{x.dtype or self.dtype} {list(x.shape)}"
            + ("" if x.layout == "contiguous" else f" ({x.layout})")
            for x in self.params[:4]
        ]
        more = f" and {len(self.params) - 4} more" if len(self.params) > 4 else ""
        return f"{options}; {', '.join(tensors)}{more}; {self.steps} step{'' if self.steps == 1 else 's'}"


@functools.lru_cache(maxsize=16)
def inputs(params: tuple[Param, ...], dtype: str, steps: int, seed: int) -> list[list[Tensor]]:
    """The parameters' values, and then each step's gradients. Every back end shares them: do not write."""
    rng, dtypes = np.random.default_rng(seed), [getattr(torch, x.dtype or dtype) for x in params]
    kinds = [[x.values for x in params], *[[x.grads for x in params]] * steps]
    return [
        [_draw(kind, x.shape, own, rng) for kind, x, own in zip(row, params, dtypes, strict=True)]
        for row in kinds
    ]


def _draw(kind: str, shape: tuple[int, ...], dtype: torch.dtype, rng: np.random.Generator) -> Tensor:
    """Random values. "mixed" puts ordinary ones beside exact zeros and ones from twelve decades."""
    size = (*shape, 2) if dtype.is_complex else shape
    # In float16 the decades stop where a gradient's square could no longer be stored.
    smallest, largest = (-7, 2) if dtype == torch.float16 else (-8, 4)
    scale: Any = {"ordinary": 1.0, "banded": 1.0, "zero": 0.0, "tiny": torch.finfo(dtype).tiny}.get(kind)
    if scale is None:
        lot = rng.random(size)
        scale = np.where(lot < 0.1, 0.0, np.where(lot < 0.4, 1.0, 10 ** rng.uniform(smallest, largest, size)))
    drawn = _banded(size, rng) if kind == "banded" else rng.uniform(-2, 2, size) * scale
    values = torch.from_numpy(np.asarray(drawn))
    return (torch.complex(*values.unbind(-1)) if dtype.is_complex else values).to(dtype)


def _banded(size: tuple[int, ...], rng: np.random.Generator) -> np.typing.NDArray[np.float64]:
    """Runs of 64 values, each over its own number of binades. Every other run has both signs."""
    run = np.arange(math.prod(size)).reshape(size) // 64
    binades = np.array([0, 1, 2, 3, 6, 7, 9, 13, 20])[run // 2 % 9]
    signs = np.where(run % 2, rng.choice([-1, 1], size), 1)
    return np.asarray(signs * rng.uniform(1.1, 1.2, size) * 2.0 ** -rng.integers(binades + 1))


def sparse(values: Tensor, seed: int) -> Tensor:
    """Some of the values: rows or single elements, and in order or else shuffled and listed twice."""
    rng = np.random.default_rng(seed)
    listed = torch.from_numpy(rng.random(values.shape[: 1 if seed & 1 else None]) < 0.6)
    indices, chosen = listed.nonzero(), values[listed]
    if seed & 2:
        order = torch.from_numpy(rng.permutation(2 * len(chosen)))
        indices, chosen = (
            indices.repeat(2, 1)[order],
            torch.cat([2 * chosen, -chosen])[order],
        )  # Sums are exact.
    return torch.sparse_coo_tensor(indices.T, chosen, values.shape, check_invariants=True)


class Guarded:
    """A copy of some values in a layout, with memory around and between them that must stay untouched."""

    def __init__(self, values: Tensor, layout: str, device: str) -> None:
        dims = list(range(values.dim()))
        fastest_first = {"transposed": dims, "channels_last": dims[1:2] + dims[:1:-1] + dims[:1]}
        strides = [0] * len(dims)
        reach = gap = 2 if layout == "strided" else 1
        for dim in fastest_first.get(layout, dims[::-1]):
            strides[dim] = reach
            reach *= max(values.shape[dim], 1)
        self._geometry = (tuple(values.shape), strides, _GUARD + (layout == "offset"))
        length = math.prod(values.shape) * gap + 2 * _GUARD
        self._buffer = torch.full((length,), _SENTINEL, dtype=values.dtype, device=device)
        # Set, and not viewed, so that it has a version counter of its own.
        self.tensor = self._buffer.new_empty(0).set_(
            self._buffer.untyped_storage(), self._geometry[2], *self._geometry[:2]
        )
        self.tensor.copy_(values)

    def intact(self) -> bool:
        outside = self._buffer.clone()
        outside.as_strided(*self._geometry).fill_(_SENTINEL)
        return bool((outside == _SENTINEL).all())
