"""Checks of arguments, with errors that name the argument."""

import math
import operator
from collections.abc import Collection
from typing import Any, TypeVar

Choice = TypeVar("Choice")


def one_of(name: str, value: Choice, choices: Collection[Any]) -> Choice:
    if value not in tuple(choices):  # A tuple also takes a value that cannot be hashed.
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r:.60}.")
    return value


def whole(name: str, value: Any, least: int = 0, most: float = math.inf) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r:.60}.")
    if number < least:
        raise ValueError(f"{name} must be {least} or more, not {number}.")
    if number > most:
        raise ValueError(f"{name} must be {most} or less, not {number}.")
    return number
