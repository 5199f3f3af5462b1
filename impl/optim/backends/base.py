"""The interface of a back end: step these lists with these scalars."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from truestep.impl.compiler.graph import Node
from truestep.impl.compiler.tracing import Program
from truestep.impl.optim.backends.fingerprint import Fingerprint, MovableFingerprint, PlacedFingerprint
from truestep.impl.tensors import compute_dtype

Lists: TypeAlias = Mapping[str, Sequence[Tensor]]
"""Parallel lists under a program's column names, on one device and each of one dtype. No two entries
overlap."""


@dataclass(frozen=True)
class Scalars:
    """The values of a back end's scalar terms. They differ between tensors only with the step count and
    the state's other numbers."""

    rows: Sequence[Sequence[float]] | Tensor
    """Numbers on the host, or a matrix on the tensors' device with a row for each."""
    which: NDArray[np.intp]
    """For each tensor, its row."""
    skip: Tensor | None = None
    """Whether to change nothing, which only the device knows. For the Triton kernel, and the loop
    where it stands in for that."""


class Backend(abc.ABC):
    """A program lowered for lists of one layout. It may be reused while only the gradients' addresses,
    the scalars and the values in the tensors change."""

    fingerprint: ClassVar[type[Fingerprint]] = PlacedFingerprint
    """How the caller tells that the written tensors are still the same."""

    grad_fingerprint: ClassVar[type[Fingerprint]] = MovableFingerprint
    """How it tells that the gradients are like the earlier ones."""

    takes_sparse: ClassVar[bool] = False
    """Otherwise the caller makes sparse gradients dense."""

    mixes_dtypes: ClassVar[bool] = False
    """Whether the lists may differ in dtype. Otherwise the caller gives such lists to the loop."""

    scalars: Sequence[Node]
    """The terms that the caller evaluates for `step`."""

    def __init__(self, program: Program, lists: Lists) -> None:
        self.program = program
        self.scalars = program.scalars
        self.compute_dtype = compute_dtype({column[0].dtype for column in lists.values()})

    def prepare(self, lists: Lists) -> Lists:
        """The lists as `step` takes them. Whatever can be refused is refused here, with nothing changed."""
        return lists

    @abc.abstractmethod
    def step(self, lists: Lists, scalars: Scalars) -> None: ...
