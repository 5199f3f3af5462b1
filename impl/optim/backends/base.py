"""The interface of a back end: step these lists with these scalars."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from truestep.impl.compiler.graph import Node
from truestep.impl.compiler.program import Program
from truestep.impl.optim.step.sharding import Shard
from truestep.impl.tensors import compute_dtype

Lists: TypeAlias = Mapping[str, Sequence[Tensor]]
"""Parallel lists under a program's column names, on one device and each of one dtype. No two entries
overlap."""


class Description(NamedTuple):
    """What a back end knows beforehand of one entry: a parameter, its gradient and its state."""

    device: torch.device
    dtypes: tuple[torch.dtype, ...]
    length: int
    """In reals."""
    addresses: tuple[int, ...] = ()
    """This and `flat` are for the kernels only."""
    flat: bool = False
    shard: Shard | None = None

    @property
    def first_block(self) -> int:
        """Its number in the whole parameter, of which this may be a shard."""
        return (self.shard and self.shard.first_block) or 0


class Scalars(NamedTuple):
    """The values of a back end's scalar terms. They differ between tensors only with the group's options, the
    step count and the state's other numbers."""

    rows: Sequence[Sequence[float]] | Tensor
    """Numbers on the host, or a matrix on the tensors' device with a row for each."""
    which: Sequence[int]
    """For each tensor, its row."""
    present: Sequence[int]
    """For each tensor, its place among the back end's entries. The others have no gradient in this step."""
    skip: Tensor | None = None
    """Whether to change nothing, which only the device knows. It comes with rows that are on the device."""


class Backend(abc.ABC):
    """A program lowered for some entries. It may be reused, on any of them, while only the gradients'
    addresses, the scalars and the values in the tensors change."""

    takes_sparse: ClassVar[bool] = False
    """Otherwise the caller makes sparse gradients dense."""

    mixes_dtypes: ClassVar[bool] = False
    """Whether the lists may differ in dtype. Otherwise the caller gives such lists to the loop, unless the
    group has a storage format."""

    follows_autograd: ClassVar[bool] = False

    needs_whole_tensors: ClassVar[bool] = False
    """Whether a shard will not do."""

    scalars: Sequence[Node]
    """The terms that the caller evaluates for `step`."""

    def __init__(self, program: Program, entries: Sequence[Description]) -> None:
        self.program = program
        self.scalars = program.scalars
        self.compute_dtype = compute_dtype(x for x in entries[0].dtypes if x != torch.uint8)
        self.kernels: Sequence[Callable[[], str]] = ()
        """Each gives the source of a kernel that a step runs."""

    @staticmethod
    def describe(program: Program, tensors: Sequence[Tensor]) -> Description:
        """One entry, whose tensors are in the order of a program's columns."""
        param = tensors[0]
        length = param.numel() * (2 if param.is_complex() else 1)
        return Description(param.device, tuple([tensor.dtype for tensor in tensors]), length)

    def prepare(self, lists: Lists) -> Lists:
        """The lists as `step` takes them. Whatever can be refused is refused here, with nothing changed."""
        return lists

    @abc.abstractmethod
    def step(self, lists: Lists, scalars: Scalars) -> None: ...

    def reduce(self, lists: Lists, scalars: Scalars) -> Tensor:
        """For a program that has `totals`: a float64 row for each, with a column for each tensor."""
        raise NotImplementedError(f"{type(self).__name__} takes no pass that only reads.")


def totals_by_tensor(program: Program, partials: Tensor, lengths: Tensor) -> Tensor:
    """Combine the results of blocks in their order. `lengths` says how many each tensor has."""
    totals = []
    for row, op in zip(partials, program.totals.values(), strict=True):
        kind, initial = ("max", -math.inf) if op == "amax" else ("sum", 0.0)
        totals.append(torch.segment_reduce(row, kind, lengths=lengths, unsafe=True, initial=initial))
    return torch.stack(totals)
