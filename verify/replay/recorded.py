"""Reads the values of a recordings file, and holds results against them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np

from truestep.verify.bounds import Array
from truestep.verify.core.errors import Violation

Value = TypeVar("Value")
Cases: TypeAlias = Iterator[tuple[str, Callable[[], str | None]]]
"""Each case's name, and its replay. That raises a Violation, or returns the reason for a known departure."""


class Result(NamedTuple):
    name: str
    verdict: Literal["same", "departs", "differs", "unreadable"]
    reason: str | None


class Malformed(Exception):
    """The file is at fault, and nothing has been shown about the code."""


class Fields(dict[str, Any]):
    """An object of the file."""

    def __missing__(self, key: str) -> NoReturn:
        raise Malformed(f"{key!r} is missing")

    def choice(self, key: str, meanings: Mapping[Any, Value]) -> Value:
        if isinstance(self[key], list | dict) or self[key] not in meanings:
            raise Malformed(f"{key!r} is {self[key]!r:.40}, and not one of {', '.join(map(str, meanings))}")
        return meanings[self[key]]

    def numbers(self, key: str) -> Array:
        return numbers(self[key], repr(key))

    def whole(self, key: str, *, may_be_null: bool = False) -> Any:
        if not (type(self[key]) is int or (may_be_null and self[key] is None)):
            raise Malformed(f"{key!r} is {self[key]!r:.40}, and not a whole number")
        return self[key]

    def objects(self, key: str) -> list["Fields"]:
        if not (isinstance(self[key], list) and all(isinstance(x, Fields) for x in self[key])):
            raise Malformed(f"{key!r} is not a list of objects")
        return list(self[key])

    def object(self, key: str) -> "Fields":
        if not isinstance(found := self[key], Fields):
            raise Malformed(f"{key!r} is not an object")
        return found


def numbers(values: Any, what: str) -> Array:
    try:
        found = np.array(values)
    except ValueError:
        raise Malformed(f"{what} has rows of unequal lengths") from None
    if found.dtype.kind not in "iuf":
        raise Malformed(f"{what} is not made of numbers")
    return found.astype(np.float64)


def require_close(what: str, seen: Any, recorded: Any, absolute: float, relative: float = 0.0) -> None:
    ours, theirs = np.asarray(seen, np.float64), numbers(recorded, f"the record of {what}")
    if ours.shape != theirs.shape and (ours.size or theirs.size):  # JSON keeps no shape for what is empty.
        raise Violation(f"{what} has shape {ours.shape}, where {theirs.shape} is recorded")
    if ours.size and not (close := np.isclose(ours, theirs, relative, absolute, equal_nan=True)).all():
        at = np.unravel_index(np.where(close, -1, np.abs(ours - theirs)).argmax(), ours.shape)
        place = f" at {list(map(int, at))}" * bool(at)
        raise Violation(f"{what}{place} is {ours[at]:.10g}, where {theirs[at]:.10g} is recorded")
