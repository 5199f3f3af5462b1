"""What one step did to some parameters, and what the oracle says that it should have done."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from truestep.verify import oracle
from truestep.verify.bounds import Array, Bounded, Precision
from truestep.verify.core.evidence import real_name
from truestep.verify.optim.snapshots import real_shape
from truestep.verify.optim.subject import Subject
from truestep.verify.oracle.matrices import FACTORS

_PIECE = 1 << 13
"""An elementwise oracle takes this many elements at a time, so that its temporaries stay in the cache."""


@dataclass(frozen=True)
class Transition:
    """One step of parameters that share options, dtype and step count, laid end to end.

    It has one parameter only, unless the oracle is elementwise.
    """

    members: Mapping[int, Tensor]
    """The parameters, by their place in the scenario."""
    before: Mapping[str, Array]
    gradient: Mapping[str, Array]
    """Its values as "grad". If it is sparse, "listed" is 1 for the elements that it has."""
    after: Mapping[str, Array]
    options: Mapping[str, Any]
    count: int
    dtype: str
    norm: Bounded | None
    """Of all the step's gradients, if they are clipped."""

    @property
    def moved(self) -> bool:
        return not np.array_equal(self.before["param"], self.after["param"], equal_nan=True)

    def expected(self, subject: Subject) -> dict[str, Bounded]:
        """The oracle's step from the subject's own state, so that errors do not add up over a trajectory."""
        return _answer(self._question(subject))

    def unrounded(self, subject: Subject) -> dict[str, Bounded]:
        """The same before it is stored."""
        return {key: x.ravel() for key, x in self._question(subject).ask().items()}

    def _question(self, subject: Subject) -> "_Question":
        # The first step starts from no state, or a wrong initial value would be taken on trust.
        arrays = {key: x for key, x in self.before.items() if key == "param" or self.count > 1}
        whole = not oracle.is_elementwise(subject.entry.oracle, self.options)
        return _Question(
            subject.entry.oracle,
            tuple((key, array.tobytes()) for key, array in sorted({**arrays, **self.gradient}.items())),
            real_shape(*self.members.values()) if whole else None,
            tuple(sorted(self.options.items())),
            self.count,
            Precision(self.dtype, subject.rounding if self.dtype in ("float16", "bfloat16") else "once"),
            (float(self.norm.value), float(self.norm.error)) if self.norm else None,
        )

    def locate(self, at: int) -> str:
        for index, param in self.members.items():
            if at < (size := math.prod(shape := real_shape(param))):
                element = [int(i) for i in np.unravel_index(at, shape)]
                return f"tensor {index} at {element} ({real_name(param.dtype)}, step {self.count})"
            at -= size
        raise IndexError(at)


@dataclass(frozen=True)
class _Question:
    name: str
    arrays: tuple[tuple[str, bytes], ...]
    shape: tuple[int, ...] | None
    """None if the elements can be taken in pieces."""
    options: tuple[tuple[str, Any], ...]
    count: int
    precision: Precision
    norm: tuple[float, float] | None

    def ask(self, piece: slice = slice(None)) -> dict[str, Bounded]:
        state = {key: self._shaped(key, np.frombuffer(data)[piece]) for key, data in self.arrays}
        param, grad, listed = state.pop("param"), state.pop("grad"), state.pop("listed", None)
        return oracle.unrounded(
            *(self.name, param, grad, state, dict(self.options), self.count, self.precision),
            norm=Bounded(*self.norm, floor=0.0) if self.norm else None,
            listed=None if listed is None else listed > 0,
        )

    def _shaped(self, key: str, array: Array) -> Array:
        if self.shape is None:
            return array
        shape = list(self.shape)
        if key in FACTORS:
            shape[FACTORS[key]] = 1
        return array.reshape(shape)


@functools.lru_cache(maxsize=512)
def _answer(question: _Question) -> dict[str, Bounded]:
    """Back ends that agree bit for bit ask the same question, which is answered once."""
    size, options = len(question.arrays[0][1]) // 8, dict(question.options)
    starts = range(0, max(size, 1), _PIECE)
    pieces = [
        {key: oracle.stored(key, x, options, question.precision) for key, x in question.ask(piece).items()}
        for piece in ([slice(x, x + _PIECE) for x in starts] if question.shape is None else [slice(None)])
    ]
    values = joined([{key: x.value.ravel() for key, x in piece.items()} for piece in pieces])
    errors = joined([{key: x.error.ravel() for key, x in piece.items()} for piece in pieces])
    return {key: Bounded(values[key], errors[key]) for key in values}


def joined(values: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    return {key: np.concatenate([each[key] for each in values]) for key in values[0]}
